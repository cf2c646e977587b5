"""Compares a repository's models with eager PyTorch, through Triton's clients.

The arguments are the server's HTTP address, its gRPC address and its process id.
"""

import os
import queue
import signal
import sys
import threading
import time
import unittest
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tritonclient.grpc
import tritonclient.http
from make_pt2_repository import MAX_BATCH, Accumulator, Affine, Lookup
from numpy.random import Generator
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

HTTP, GRPC, SERVER = sys.argv[1:]
# More than a model has slots, so that some sequences wait.
CLIENTS = 12
PATIENCE_SECONDS = 60


def numbers(random: Generator, *shape: int) -> np.ndarray:
    """Whole numbers, whose sums are exact in any order."""
    return random.integers(-9, 10, shape).astype(np.float32)


def eager(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return module(*map(torch.tensor, args), **{name: torch.tensor(it) for name, it in kwargs.items()})


def process_of(model: str) -> int:
    lists = Path(f"/proc/{SERVER}/task").glob("*/children")
    children = [pid for path in lists for pid in path.read_text().split()]
    [pid] = [pid for pid in children if f"\0{model}/1".encode() in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return int(pid)


class OverEitherProtocol(unittest.TestCase):
    triton: Any
    address: str
    ask: Callable[..., Any]

    def setUp(self) -> None:
        self.client = self.connect()
        self.addCleanup(self.client.close)

    def connect(self) -> Any:
        return self.triton.InferenceServerClient(self.address)

    def inputs(self, arrays: dict[str, np.ndarray], **encoding: bool) -> list[Any]:
        tensors = [self.triton.InferInput(name, it.shape, np_to_triton_dtype(it.dtype)) for name, it in arrays.items()]
        return [tensor.set_data_from_numpy(it, **encoding) for tensor, it in zip(tensors, arrays.values(), strict=True)]

    def concurrently(self, work: Callable[[Any, int, Generator], None]) -> None:
        def run(index: int) -> None:
            with self.connect() as client:
                work(client, index, np.random.default_rng(index))

        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(run, range(CLIENTS)))

    def check(self, result: Any, name: str, want: Any) -> None:
        np.testing.assert_array_equal(result.as_numpy(name), np.asarray(want), strict=True)

    def check_affine(self, client: Any, random: Generator, rows: int = 1) -> None:
        x, bias = numbers(random, rows, 4), numbers(random, rows, 3)
        result = client.infer("affine", self.inputs({"KWARGS[bias]": bias, "ARGS[0]": x}))
        for name, want in eager(Affine(), x, bias=bias).items():
            self.check(result, f"RESULT[{name}]", want)

    def add(self, client: Any, model: str, sequence: int, x: np.ndarray, start: bool = False, end: bool = False) -> Any:
        inputs = self.inputs({"INPUT__0": x})
        return client.infer(model, inputs, sequence_id=sequence, sequence_start=start, sequence_end=end)

    def counts(self, model: str) -> np.ndarray:
        [statistics] = self.ask("get_inference_statistics", model)["model_stats"]
        return np.array([int(statistics.get(name, 0)) for name in ("inference_count", "execution_count")])

    def test_each_request_of_a_batch_gets_its_own_rows(self) -> None:
        def work(client: Any, index: int, random: Generator) -> None:
            for _ in range(10):
                self.check_affine(client, random, rows=index % 3 + 1)
                shape = random.integers(1, 3, 2)
                ids, scales = random.integers(0, 10, shape), numbers(random, *shape)
                result = client.infer("lookup", self.inputs({"INPUT__0": ids, "INPUT__1": scales}), model_version="1")
                self.check(result, "RESULT", eager(Lookup(), ids, scales))

        before = self.counts("affine")
        self.concurrently(work)
        rows, batches = self.counts("affine") - before
        self.assertEqual(rows, CLIENTS * 10 * 2)
        self.assertLess(batches, CLIENTS * 10)

    def test_each_sequence_has_its_own_state_and_controls(self) -> None:
        def work(client: Any, index: int, random: Generator) -> None:
            for model in ("accumulator", "accumulator_oldest"):
                state: np.ndarray = np.zeros((1, 4), np.float32)
                steps = 1 + index
                for step in range(steps):
                    x, start, end = numbers(random, 1, 4), step == 0, step == steps - 1
                    controls = [[[int(it)]] for it in (start, end, True, index + 1)]
                    total, seen, state = (it.numpy() for it in eager(Accumulator(), x, state, *controls))
                    result = self.add(client, model, index + 1, x, start, end)
                    self.check(result, "OUTPUT__0", total)
                    self.check(result, "OUTPUT__1", seen)

        self.concurrently(work)

    def test_a_crash_ends_the_sequences_of_its_model_and_nothing_else(self) -> None:
        one: np.ndarray = np.ones((1, 4), np.float32)
        victims = 4
        failures: list[str] = []
        all_started = threading.Barrier(CLIENTS, timeout=PATIENCE_SECONDS)

        def work(client: Any, index: int, random: Generator) -> None:
            """Each client adds ones until the crash has ended the victims' sequences. The last one causes it."""
            model, total = "accumulator" if index < victims else "accumulator_oldest", 1
            self.add(client, model, 100 + index, one, start=True)
            all_started.wait()
            deadline = time.monotonic() + PATIENCE_SECONDS
            while len(failures) < victims:
                self.assertLess(time.monotonic(), deadline)
                total += 1
                if index == CLIENTS - 1 and total == 5:
                    os.kill(process_of("accumulator"), signal.SIGKILL)
                try:
                    self.check(self.add(client, model, 100 + index, one), "OUTPUT__0", total * one)
                except InferenceServerException as error:
                    self.assertLess(index, victims, error)
                    return failures.append(error.message())
                self.check_affine(client, random)
            self.check(self.add(client, model, 100 + index, one, end=True), "OUTPUT__0", (total + 1) * one)

        self.concurrently(work)
        self.assertEqual(["process crashed" in message for message in failures], [True] * victims, failures)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.client.is_model_ready("accumulator"):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)
        with self.assertRaisesRegex(InferenceServerException, "process crashed"):
            self.add(self.client, "accumulator", 100, one)
        self.add(self.client, "accumulator", 100, 5 * one, start=True)
        self.check(self.add(self.client, "accumulator", 100, one, end=True), "OUTPUT__0", 6 * one)

    def test_a_request_that_does_not_fit_is_refused_in_tritons_words(self) -> None:
        def ones(*shape: int, dtype: type = np.float32) -> np.ndarray:
            return np.ones(shape, dtype)

        def affine(x: np.ndarray, bias: np.ndarray) -> tuple[str, dict[str, np.ndarray]]:
            return "affine", {"ARGS[0]": x, "KWARGS[bias]": bias}

        row, rows = ("accumulator", {"INPUT__0": ones(1, 4)}), ("accumulator", {"INPUT__0": ones(2, 4)})
        classes = [self.triton.InferRequestedOutput("RESULT[y]", class_count=2)]
        cases: list[tuple[Any, dict[str, Any], str]] = [
            (affine(ones(MAX_BATCH + 1, 4), ones(MAX_BATCH + 1, 3)), {}, f"batch-size must be <= {MAX_BATCH}"),
            (affine(ones(8, 4), ones(2, 3)), {}, "batch size does not match other inputs"),
            (affine(ones(1, 4, dtype=np.float64), ones(1, 3)), {}, "FP64"),
            (affine(ones(1, 5), ones(1, 3)), {}, "shape"),
            (affine(ones(1, 4), ones(1, 3)), {"model_version": "2"}, "version"),
            (affine(ones(1, 4), ones(1, 3)), {"outputs": classes}, "classification"),
            (("afine", {"x": ones(1)}), {}, '"affine"'),
            (row, {}, "non-zero or non-empty correlation ID"),
            (row, {"sequence_id": 404}, "must specify the START flag"),
            (rows, {"sequence_id": 404, "sequence_start": True}, "must specify batch-size 1"),
        ]
        for (model, arrays), options, fragment in cases:
            with self.subTest(fragment), self.assertRaisesRegex(InferenceServerException, fragment):
                self.client.infer(model, self.inputs(arrays), **options)

    def test_the_server_describes_its_models(self) -> None:
        self.assertTrue(self.client.is_server_live() and self.client.is_server_ready())
        ready = [self.client.is_model_ready(*it) for it in (("affine", "1"), ("affine", "2"), ("other", ""))]
        self.assertEqual(ready, [True, False, False])
        self.assertIn("binary_tensor_data", self.ask("get_server_metadata")["extensions"])
        metadata = self.ask("get_model_metadata", "lookup")
        self.assertEqual((metadata["platform"], metadata["versions"]), ("torch_aoti", ["1"]))
        [output] = metadata["outputs"]
        self.assertEqual((output["datatype"], list(map(int, output["shape"]))), ("FP32", [-1, 2, -1]))
        config = self.ask("get_model_config", "accumulator")
        config = config.get("config", config)
        self.assertEqual((config["max_batch_size"], config["input"][0]["data_type"]), (MAX_BATCH, "TYPE_FP32"))
        self.assertEqual(config["sequence_batching"]["state"][0]["input_name"], "sum__1")
        self.assertNotIn("dynamic_batching", config)
        self.assertEqual(len(self.ask("get_inference_statistics")["model_stats"]), 4)


class OverHttp(OverEitherProtocol):
    triton, address = tritonclient.http, HTTP

    def ask(self, method: str, *args: str) -> Any:
        return getattr(self.client, method)(*args)

    def test_tensors_may_be_json_in_either_direction(self) -> None:
        x: np.ndarray = np.zeros((2, 4), np.float32)
        bias = np.array([[0.1, 3e38, 3e38], [-1e-40, 0, 7]], np.float32)
        want = eager(Affine(), x, bias=bias)
        inputs = self.inputs({"ARGS[0]": x}) + self.inputs({"KWARGS[bias]": bias}, binary_data=False)
        outputs = [self.triton.InferRequestedOutput(f"RESULT[{name}]", binary_data=name == "y") for name in want]
        result = self.client.infer("affine", inputs, outputs=outputs, request_id="mine")
        self.assertEqual(result.get_response()["id"], "mine")
        self.assertIn(float("inf"), result.get_output("RESULT[sums]")["data"])
        for name in want:
            self.check(result, f"RESULT[{name}]", want[name])

    def test_the_index_and_the_config_have_tritons_json(self) -> None:
        self.assertIn(
            {"name": "affine", "version": "1", "state": "READY", "reason": ""}, self.client.get_model_repository_index()
        )
        self.assertEqual(self.client.get_model_config("lookup")["output"][0]["dims"], [2, -1])


class OverGrpc(OverEitherProtocol):
    triton, address = tritonclient.grpc, GRPC

    def ask(self, method: str, *args: str) -> Any:
        return getattr(self.client, method)(*args, as_json=True)

    def test_tensors_may_come_as_typed_contents(self) -> None:
        request = service_pb2.ModelInferRequest(model_name="lookup")
        request.inputs.add(name="INPUT__0", datatype="INT64", shape=[1, 2], contents={"int64_contents": [3, 9]})
        request.inputs.add(name="INPUT__1", datatype="FP32", shape=[1, 2], contents={"fp32_contents": [1, 0.5]})
        result = self.triton.InferResult(self.client._client_stub.ModelInfer(request))
        self.check(result, "RESULT", eager(Lookup(), [[3, 9]], [[1, 0.5]]))

    def test_a_stream_keeps_the_order_of_each_sequence(self) -> None:
        results: queue.Queue[Any] = queue.Queue()
        steps, sequences = 30, (1, 2, 3)
        self.client.start_stream(lambda result, error: results.put(error or result))
        for step in range(steps):
            for sequence in sequences:
                inputs = self.inputs({"INPUT__0": np.full((1, 4), step * sequence, np.float32)})
                place = {"sequence_id": sequence, "sequence_start": step == 0, "sequence_end": step == steps - 1}
                self.client.async_stream_infer("accumulator", inputs, request_id=f"{sequence} {step}", **place)
        for _ in range(steps * len(sequences)):
            result = results.get(timeout=PATIENCE_SECONDS)
            sequence, step = map(int, result.get_response().id.split())
            self.check(result, "OUTPUT__0", np.full((1, 4), sum(range(step + 1)) * sequence, np.float32))


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], "OverHttp", "OverGrpc"])
