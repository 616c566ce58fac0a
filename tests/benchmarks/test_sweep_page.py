from benchmarks.expert_sweep import report
from serving.messages.sweep import all_cases


def test_the_page_shows_a_record_of_every_case():
    _, stock, patched = report.read_record()
    assert [cell.case for cell in stock] == [cell.case for cell in patched] == all_cases()
    assert report.PAGE.read_text() == report.page(), "run `make sweep-docs`"


def test_a_record_is_written_as_it_is_read(tmp_path):
    report.write_record(tmp_path / "record.csv", *report.read_record())
    assert (tmp_path / "record.csv").read_text() == report.RECORD.read_text()
