"""A task's life: frame sizes, `map`, threads and closing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.vision_models import colour_map, face_bundle, labelled_colours, spots

import litegpu
from litegpu import InputError
from litegpu.runtime.engine import Engine
from litegpu.testing import GraphBuilder


def flat(channel, width, height):
    frame = np.zeros((height, width, 3), np.uint8)
    frame[..., channel] = 255
    return frame


def test_a_new_frame_size_compiles_nothing(load_on_each, monkeypatch):
    task = load_on_each(colour_map(), cache_dir=False)
    programs = task.report.programs_compiled
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "compile", lambda *_: pytest.fail("a plan was made"))
        for number, (width, height) in enumerate([(1, 1), (1920, 1080), *((31 + i, 7 * i + 3) for i in range(12))]):
            mask = task(flat(number % 2, width, height)).mask
            assert mask.shape == (height, width) and (mask == 1 + number % 2).all()
    assert (task(flat(1, 4000, 3000)).mask == 2).all()
    assert task.report.programs_compiled == programs


def test_the_frame_goes_up_once_and_only_the_answer_comes_down(load):
    task, frame = load(face_bundle()), spots((40, 24))
    task(frame)
    assert frame.nbytes <= task.report.bytes_up < frame.nbytes + 256
    assert task.report.bytes_down == 4 * 4 * (468 * 3 + 18)
    task = load(colour_map())
    task(frame)
    assert task.report.bytes_down == frame.nbytes // 3


def test_frames_on_the_device_are_read_where_they_lie(load_on_each):
    task, marker = load_on_each(colour_map()), load_on_each(face_bundle())
    device, frames = task.report.device.id, [flat(i % 2, 9 + i // 4, 7) for i in range(12)]
    there = [litegpu.to_device(frame, device) for frame in frames]
    programs, want = task.report.programs_compiled, [task(frame).mask.tolist() for frame in frames]
    assert [task(frame).mask.tolist() for frame in there] == want
    assert task.report.bytes_up < 256 and task.report.programs_compiled == programs
    mixed = [(frames if i % 3 else there)[i] for i in range(12)]
    assert [result.mask.tolist() for result in task.map(mixed)] == want
    assert task(there[0]).draw(there[0]).size == (9, 7)

    frame = spots((40, 24))
    for got, wanted in zip(
        marker.map(litegpu.to_device(frame, device) for _ in range(3)), marker.map([frame] * 3), strict=True
    ):
        assert len(got.landmarks) == 1 and np.array_equal(got.landmarks, wanted.landmarks)
    there[0].close()
    with pytest.raises(InputError, match="the frame has been closed"):
        task(there[0])


def test_a_frame_that_a_model_makes_on_the_device(load):
    task, b = load(labelled_colours()), GraphBuilder()
    swap = b.build(b.op("REVERSE_V2", b.input(flat(0, 5, 3)), [2]))
    with litegpu.load(swap, device=task.report.device.id) as model:
        assert task(*model.on_device(flat(0, 5, 3))).classes[0].label == "blue"


def test_map_keeps_order_over_sizes_and_delivers_what_came_before_an_error(load_on_each):
    task, buffer = load_on_each(labelled_colours()), flat(0, 9, 9)

    def frames():
        for number in range(7):
            # A camera fills the same memory again.
            buffer[:] = flat(number % 3, 9, 9)
            yield buffer if number < 4 else flat(number % 3, number, 5)
        yield buffer[:0]

    found = []
    with pytest.raises(InputError, match="empty"):
        found.extend(result.classes[0].index for result in task.map(frames()))
    assert found == [0, 1, 2, 0, 1, 2, 0]
    for no_frames in (buffer, "video.mp4"):
        with pytest.raises(InputError, match="map takes"):
            task.map(no_frames)


def test_calls_of_many_sizes_may_come_between_those_of_a_map(load):
    task = load(labelled_colours())
    for number, result in enumerate(task.map(flat(i % 3, 8, 8) for i in range(4))):
        assert result.classes[0].index == number % 3
        assert [task(flat(2, 9 + i, 3)).classes[0].index for i in range(12)] == [2] * 12


def test_threads_share_a_task(load):
    task = load(labelled_colours())
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda i: task(flat(i % 3, 5 + i % 11, 5)).classes[0].index, range(60))
        assert list(found) == [i % 3 for i in range(60)]


def test_half_precision(load_on_each):
    """Places in a wide frame are finer than halves could hold."""
    frame = spots((3840, 256), size=(4096, 1024), side=256)
    exact, half = (load_on_each(face_bundle(), precision_loss_allowed=loss)(frame).landmarks for loss in (False, True))
    assert len(exact) == 1 and np.abs(np.subtract(exact, half)).max() < 1


def test_a_closed_task_says_so(load):
    task = load(labelled_colours())
    task(flat(0, 4, 4))
    task.close()
    with pytest.raises(litegpu.Error, match="closed"):
        task(flat(0, 4, 4))
    assert task.report.dispatches
