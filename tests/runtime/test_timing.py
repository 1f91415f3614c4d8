import time

import onnx
import pytest
from graphs import inputs_for, mlp

from onnxmpq.backends.openvino import CompiledModel, import_openvino
from onnxmpq.runtime.profiles import KernelTime, uninterrupted, without_waits
from onnxmpq.runtime.timing import cpu_clock, time_against


class Worker:
    """It works for some milliseconds, and is then off the core for some more, as if another process had it."""

    on_cpu = True

    def __init__(self, working_ms, waiting_ms):
        self.working_ms, self.waiting_ms = working_ms, waiting_ms

    def run(self, feed):
        end = time.thread_time() + self.working_ms / 1e3
        while time.thread_time() < end:
            pass
        time.sleep(self.waiting_ms / 1e3)


@pytest.mark.skipif(cpu_clock() is not time.thread_time, reason="this system counts CPU time in coarse ticks")
def test_time_off_the_core_does_not_count():
    timing = time_against(Worker(4, 12), Worker(2, 0), {}, closely=False)
    assert timing.float_ms / timing.latency_ms == pytest.approx(2, rel=0.2)


def test_a_device_is_timed_while_the_thread_waits_for_it():
    device = Worker(0, 5)
    device.on_cpu = False
    assert time_against(device, device, {}, closely=False).latency_ms >= 2.5


def test_interruptions_are_taken_out_of_a_profile():
    assert uninterrupted([0.11, 6.1, 0.1, 3.1]) == [0.11, 0.1]
    found = without_waits(
        [KernelTime("a", "", 1), KernelTime("b", "", 15), KernelTime("c", "", 12)], total_ms=10, share=1 / 3
    )
    assert [kernel.ms for kernel in found] == pytest.approx([1, 5, 4])


def test_openvino_is_timed_at_the_precision_that_its_users_get(tmp_path):
    onnx.save(mlp(), path := tmp_path / "model.onnx")
    runner, default = CompiledModel(path, threads=1), import_openvino().Core().compile_model(path, "CPU")
    assert runner.run(inputs_for(mlp(), 2))[0].shape == (2, 32)
    key = "INFERENCE_PRECISION_HINT"
    assert runner.request.get_compiled_model().get_property(key) == default.get_property(key)
