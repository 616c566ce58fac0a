"""One list of transparent frames, sent to Gemma-4 with different background colours."""

import base64
import io

from PIL import Image

WHITE, BLACK = [255, 255, 255], [0, 0, 0]


def _video(side):
    Image.new("RGBA", (side, side)).save(file := io.BytesIO(), "PNG")
    return "data:video/jpeg;base64," + ",".join([base64.b64encode(file.getvalue()).decode()] * 2)


def _send_video(server, url, uuid, background):
    part = {"type": "video_url", "video_url": {"url": url}, "uuid": uuid}
    server.chat([part], media_io_kwargs={"image": {"rgba_background_color": background}})
    [feature] = server.engine.request.mm_features
    pixels = feature.data["pixel_values_videos"].data
    return {"key": feature.identifier, "brightness": pixels.float().mean().item()}


def observe(recipes):
    server = recipes.server("gemma-4")
    return {
        uuid_use: [_send_video(server, url, uuid, background) for background in (WHITE, BLACK, WHITE)]
        for uuid_use, (url, uuid) in {"no uuid": (_video(64), None), "one uuid": (_video(96), "clip")}.items()
    }
