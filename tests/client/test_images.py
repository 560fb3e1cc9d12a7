"""Synthetic images: real JPEG files, each unlike all others, from the flags to the server and the report."""

import base64
import csv
import io
import json
import pickle
import re
import zlib

import numpy as np
import pytest
from PIL import Image

from profile_generation.client.dialect import Dialect
from profile_generation.client.jpeg import Photographs, photographs
from profile_generation.client.transport.upload import slices
from profile_generation.errors import UsageError
from profile_generation.protocol import plan
from profile_generation.protocol.endpoint import endpoint_of
from profile_generation.settings.checks import check_settings
from profile_generation.settings.settings import make_settings
from profile_generation.settings.variants import Variant
from profile_generation.sweep.searches import plan_searches
from profile_generation.workload.points import plan_points
from profile_generation.workload.probes import Probes
from tests.support.command import measure
from tests.support.scripted_server import DONE, MODEL, ScriptedServer, delta, driver_for, prompt, run, usage

IMAGE_TOKENS = 50


def jpeg(source, serial):
    encoded = b"".join(source.pieces(serial))
    assert len(encoded) == source.size_bytes(serial)
    return base64.b64decode(encoded, validate=True)


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def parts_of(seen):
    contents = (message["content"] for message in seen.body["messages"])
    return [p for each in contents for p in ([{"text": each}] if isinstance(each, str) else each)]


def images_of(seen):
    urls = [part["image_url"]["url"] for part in parts_of(seen) if "image_url" in part]
    return [base64.b64decode(url.removeprefix("data:image/jpeg;base64,"), validate=True) for url in urls]


def seeing(image_tokens=IMAGE_TOKENS, counts=True):
    def script(seen):
        tokens = sum(len(p["text"].split()) if "text" in p else image_tokens for p in parts_of(seen))
        ending = [usage(seen.asked, tokens + 3 * len(seen.body["messages"]))] if counts else []
        return [*[delta(content=" a")] * seen.asked, delta("length"), *ending, DONE]

    return script


@pytest.mark.parametrize("size", [(16, 16), (17, 33), (640, 16), (16, 8192), (333, 201)], ids=str)
def test_an_image_of_any_size_decodes_to_its_last_row(size):
    found = pixels(jpeg(Photographs(*size, seed=sum(size)), 12345))
    assert found.shape == (size[1], size[0], 3)
    # A decoder paints flat grey from where it has lost its way.
    assert all(np.ptp(found[top : top + 16, -16:]) > 0 for top in range(0, size[1], 16))


def test_every_bit_of_the_serial_number_changes_the_pixels_of_the_smallest_image():
    source, serials = photographs(16, 16, 0), [0, *(1 << bit for bit in range(100)), (1 << 100) - 1]
    assert len({pixels(jpeg(source, serial)).tobytes() for serial in serials}) == len(serials)


def test_an_image_compresses_as_a_photograph_does():
    data = jpeg(photographs(512, 512, 0), 1)
    assert 1.5 < 8 * len(data) / 512**2 < 3
    assert len(zlib.compress(data)) > 0.85 * len(data)
    # Its pixels are a photograph's too, and not only its file: noise would give 24 bits, and a flat image none.
    Image.open(io.BytesIO(data)).save(lossless := io.BytesIO(), "PNG")
    assert 8 < 8 * lossless.tell() / 512**2 < 18
    other = pixels(jpeg(photographs(512, 512, 0), 2))
    assert (pixels(data) != other).any(axis=2).mean() > 0.8


def test_another_process_gets_the_recipe_and_makes_the_same_images():
    source = Photographs(64, 48, 7)
    assert len(sent := pickle.dumps(source)) < 200
    assert jpeg(pickle.loads(sent), 5) == jpeg(source, 5)


def test_later_turns_carry_the_images_and_a_sequel_renews_them():
    with ScriptedServer(seeing()) as server, driver_for(server.url, api="chat") as driver:
        images = tuple(plan.Image(32, 32, 0, serial) for serial in (0, 1))
        turns = [plan.Turn(plan.Prompt(prompt(driver, 9), images=images), 3)]
        turns.append(plan.Turn(plan.Prompt(prompt(driver, 5)), 3, continues=True))
        done = run(driver, [plan.Conversation(turns)], sequel=plan.Sequel(3)).done
    assert [record.error for record in done] == [""] * 6
    sent = list(map(images_of, server.measured))
    assert sent[::2] == sent[1::2] and len({image for each in sent for image in each}) == 6


@pytest.mark.slow
def test_sizes_are_an_axis_and_no_image_is_sent_twice(tmp_path):
    flags = ("-c", 2, "-pt", 20, "-ct", 3, "-tr", 2, "--images", 2, "--client-processes", 2)
    with ScriptedServer(seeing()) as server:
        done = measure(tmp_path, MODEL, "--url", server.url, "--image-size", "64x48", "400X300", *flags)
    assert done.status == 0, done.output
    sent = [pixels(image) for seen in server.measured for image in images_of(seen)]
    assert [each.shape[:2] for each in sent] == [(48, 64)] * 12 + [(300, 400)] * 12
    assert len({each.tobytes() for each in sent}) == 24
    assert [point["image_size"] for point in done.points] == ["64x48", "400x300"]
    largest = max(int(seen.headers["Content-Length"]) for seen in server.measured)
    assert done.points[1]["client"]["upload_bytes"]["mean"] == pytest.approx(largest, rel=0.1)
    for point, row in zip(
        done.points, csv.DictReader((done.folder / "results.csv").read_text().splitlines())
    ):
        assert point["metrics"]["input_tokens"] == 4 * (20 + 2 * IMAGE_TOKENS)
        assert not {"prompt_length", "images_uncounted"} & {each["code"] for each in point["warnings"]}
        assert (row["image_size"], row["images"]) == (point["image_size"], "2")
        assert (
            float(row["counted_prompt_tokens"]) == 20 + 2 * IMAGE_TOKENS and float(row["upload_p50_ms"]) > 0
        )


@pytest.mark.slow
def test_a_server_that_drops_or_does_not_count_images_is_named(tmp_path):
    def script(seen):
        return (seeing(0) if seen.asked == 3 else seeing(counts=False))(seen)

    flags = ("-c", 1, "-pt", 20, 20, "-ct", 3, 4, "-tr", 1, "-w", 0, "--image-size", "32x32")
    with ScriptedServer(script) as server:
        dropped, uncounted = measure(tmp_path, MODEL, "--url", server.url, *flags).points
    assert "images_uncounted" in [each["code"] for each in dropped["warnings"]]
    assert uncounted["images"]["prompt_tokens"]["mean"] is None
    assert uncounted["sources"]["images.prompt_tokens"].startswith("absent: the server did not count")


@pytest.mark.parametrize("typed", ["512x512 1024X768", "512 x 512, 1024×768", ["0512x512", "1024*768"]])
def test_sizes_read_as_people_type_them(typed):
    assert make_settings("sweep", {"image_size": typed}).image_size == ("512x512", "1024x768")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"image_size": "512"}, "expected WIDTHxHEIGHT"),
        ({"image_size": "512x8"}, "from 16 to 8,192"),
        ({"image_size": "9000x512"}, "from 16 to 8,192"),
        ({"image_size": None, "images": 2}, "--images needs --image-size"),
        ({"images": 0}, "at least 1"),
        ({"url": None}, "in-process engines"),
        ({"api": "completions"}, "/v1/completions takes no images"),
        ({"url": "localhost:1/v1/completions"}, "/v1/completions takes no images"),
    ],
    ids=str,
)
def test_what_cannot_take_images_is_refused(flags, words):
    with pytest.raises(UsageError, match=words):
        check_settings(
            make_settings("sweep", {"model": "m", "url": "localhost:1", "image_size": "64x64"} | flags)
        )


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_each_api_gets_the_images_whole(api):
    images = tuple(plan.Image(200, 100, 0, serial) for serial in (4, 5))
    message = Dialect(endpoint_of("localhost:1"), MODEL, api).message(
        plan.Prompt(text="a", images=images), 3, True
    )
    head, _, body = b"".join(slices(message)).partition(b"\r\n\r\n")
    assert head.endswith(b"Content-Length: %d" % len(body))
    _, *parts = json.loads(body)["input" if api == "responses" else "messages"][0]["content"]
    found = [re.search(r"/9j/[\w+/]+", json.dumps(part))[0] for part in parts]
    assert list(map(base64.b64decode, found)) == [jpeg(photographs(200, 100, 0), each) for each in (4, 5)]


def test_a_search_keeps_its_size_and_a_trace_takes_none(tmp_path):
    flags = {"model": "m", "url": "localhost:1", "image_size": "64x64", "slo": "e2e.p50<=1s"}
    assert Probes(Variant(make_settings("capacity", flags), {})).at_concurrency(2).image_size == "64x64"
    searches = plan_searches([Variant(make_settings("capacity", flags | {"image_size": "64x64 32x32"}))])
    assert [search.probes.at_concurrency(2).image_size for search in searches] == ["64x64", "32x32"]
    (trace := tmp_path / "trace.jsonl").write_text('{"timestamp": 0, "input_length": 8, "output_length": 8}')
    with pytest.raises(UsageError, match="replayed as they are"):
        plan_points([Variant(make_settings("throughput", flags | {"dataset": trace}), {})])
