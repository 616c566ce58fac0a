"""Ordinary media options reach the recipes' real processors, and costly ones are rejected."""

import openai
import pytest

from tests.requests.media import red_png, red_video

IMAGE = [{"type": "image_url", "image_url": {"url": red_png(400)}}]
VIDEO = [{"type": "video_url", "video_url": {"url": red_video(128, 8)}}]
PROCESSOR, IO = "mm_processor_kwargs", "media_io_kwargs"


@pytest.mark.parametrize(
    ("recipe", "content", "fields"),
    [
        ("gemma-4", IMAGE, {PROCESSOR: {"max_soft_tokens": 1120}}),
        ("gemma-4", VIDEO, {IO: {"video": {"num_frames": 2}}}),
        ("llama-4", IMAGE, {PROCESSOR: {"max_patches": 1}}),
        ("qwen3-omni", IMAGE, {PROCESSOR: {"min_pixels": 3136, "max_pixels": 50176}}),
        ("qwen3-omni", IMAGE, {PROCESSOR: {"size": {"shortest_edge": 512**2, "longest_edge": 4096**2}}}),
        ("qwen3-omni", VIDEO, {IO: {"video": {"num_frames": 4}}, PROCESSOR: {"fps": 2, "use_audio_in_video": False}}),
    ],
)
def test_an_ordinary_option_changes_the_prompt(server, recipe, content, fields):
    server.configure(recipe)
    assert server.chat(content, **fields).usage.prompt_tokens != server.chat(content).usage.prompt_tokens


def test_options_that_cost_nothing_are_accepted(server):
    server.configure("qwen3-omni")
    video = {"num_frames": -1, "fps": 29.97, "frames_indices": list(range(0, 90_000, 200)), "total_num_frames": 90_000}
    options = {"use_audio_in_video": True, "fps": [2.0, 1.0], "min_pixels": 256 * 28 * 28, "do_resize": False}
    io = {"video": video, "image": {"rgba_background_color": [0, 0, 255]}}
    assert server.chat(**{PROCESSOR: options, IO: io}).choices[0].message.content == "Yes."


@pytest.mark.parametrize(
    ("recipe", "fields", "message"),
    [
        ("gemma-4", {PROCESSOR: {"max_soft_tokens": 10**6}}, "kwargs.max_soft_tokens is above its limit of 1120"),
        ("gemma-4", {PROCESSOR: {"images_kwargs": {"pooling_kernel_size": 99}}}, "images_kwargs.pooling_kernel_size"),
        ("gemma-4", {PROCESSOR: {"audio_kwargs": {"max_length": 10**400}}}, "max_length is above its limit"),
        ("gemma-4", {PROCESSOR: {"device": "cuda"}}, 'device is limited to "cpu"'),
        ("gemma-4", {PROCESSOR: {"unheard_of": [[10**9]]}}, "unheard_of is above its limit of 16384"),
        ("gemma-4", {PROCESSOR: {"image_mean": [0] * 20_000}}, "image_mean is above 16384 values"),
        ("gemma-4", {IO: {"video": {"num_frames": 10**5}}}, "media_io_kwargs.video.num_frames is above its limit"),
        ("gemma-4", {IO: {"video": {"fps": "nan"}}}, "video.fps is above its limit of 240"),
        ("llama-4", {PROCESSOR: {"max_patches": 4096}}, "max_patches is above its limit of 128"),
        ("llama-4", {PROCESSOR: {"size": {"shortest_edge": 65536}}}, "size.shortest_edge is above its limit of 2048"),
        ("llama-4", {PROCESSOR: {"size": {"height": 2048}, "max_patches": 128}}, "size.height times 128 frames or"),
        ("qwen3-omni", {PROCESSOR: {"size": {"longest_edge": 10**9}}}, "longest_edge is above its limit of 33554432"),
        ("qwen3-omni", {PROCESSOR: {"min_pixels": 10**6}, IO: {"video": {"num_frames": -1}}}, "min_pixels times 768"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_costly_value_is_rejected_by_name(server, recipe, fields, message):
    server.configure(recipe)
    with pytest.raises(openai.BadRequestError) as rejection:
        server.chat(IMAGE, **fields)
    assert message in rejection.value.body["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "Hello"}),
        ("/v1/completions", {"prompt": "Hello"}),
        ("/v1/chat/completions/batch", {"messages": [[{"role": "user", "content": "Hello"}]]}),
        ("/tokenize", {"messages": [{"role": "user", "content": "Hello"}]}),
    ],
)
def test_the_other_routes_have_the_same_limits(server, path, body):
    server.configure("gemma-4")
    server.call(path, body | {PROCESSOR: {"fps": 2}})
    with pytest.raises(openai.BadRequestError, match="fps is above its limit"):
        server.call(path, body | {PROCESSOR: {"fps": 10**6}})


def test_an_operator_can_lift_the_limits(server):
    server.configure("llama-4", options=["--trust-request-mm-kwargs"])
    assert server.chat(IMAGE, **{PROCESSOR: {"max_patches": 129}}).choices[0].message.content == "Yes."
