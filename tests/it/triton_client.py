"""Drives the SmolLM2 server at KSERVE_ADDRESS, which is served as "smol" and "other", with Triton's client."""

import json
import os
import queue
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

COUNT = "1, 2, 3, 4, 5,"
COUNTED = " 6, 7,"
GREEDY = {"temperature": 0, "max_tokens": len(COUNTED)}
INPUTS = ["text_input", "stream", "sampling_parameters", "exclude_input_in_output", "max_tokens"]
OUTPUTS = ["text_output", "finish_reason", "num_input_tokens", "num_output_tokens", "history"]
RETURNED = ["finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens"]
INPUTS += [f"return_{name}" for name in RETURNED]
OUTPUTS += ["cumulative_logprob", "logprobs"]
PATIENCE_SECONDS = 120


def tensor(name: str, values: Any) -> Any:
    array = np.array(values)
    array = array.astype({"U": object, "S": object, "i": np.int32}.get(array.dtype.kind, array.dtype))
    result = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    result.set_data_from_numpy(array)
    return result


def tensors(**inputs: Any) -> list[Any]:
    return [tensor(name, values) for name, values in inputs.items()]


def answer_only(text: str) -> list[Any]:
    return tensors(text_input=[[text]], exclude_input_in_output=[[True]])


def asked(*names: str) -> list[Any]:
    return [triton.InferRequestedOutput(name) for name in names]


def texts(result: Any, name: str = "text_output") -> list[str]:
    return [element.decode() for element in result.as_numpy(name).flat]


def is_final(result: Any) -> bool:
    return result.get_response().parameters["triton_final_response"].bool_param


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(triton.InferenceServerClient(os.environ["KSERVE_ADDRESS"]))
        self.events: queue.Queue[Any] = queue.Queue()

    def infer(self, inputs: list[Any], model: str = "smol", **more: Any) -> Any:
        return self.client.infer(model, inputs, **{"parameters": GREEDY, **more})

    @contextmanager
    def refused(self, fragment: str, code: str = "INVALID_ARGUMENT") -> Iterator[None]:
        with self.assertRaises(InferenceServerException) as caught:
            yield
        self.assertIn(fragment, caught.exception.message())
        self.assertEqual(caught.exception.status(), f"StatusCode.{code}")

    def start_stream(self, **more: Any) -> None:
        self.client.start_stream(lambda result, error: self.events.put(error or result), **more)
        self.addCleanup(self.client.stop_stream, cancel_requests=True)

    def send(self, inputs: list[Any], model: str = "smol", **more: Any) -> None:
        self.client.async_stream_infer(model, inputs, **{"parameters": GREEDY, **more})

    def event(self) -> Any:
        return self.events.get(timeout=PATIENCE_SECONDS)

    def until_final(self) -> list[Any]:
        results = [self.event()]
        while not is_final(results[-1]):
            results.append(self.event())
        return results


class Metadata(Case):
    def test_health(self) -> None:
        self.assertTrue(self.client.is_server_live() and self.client.is_server_ready())
        models = [("smol", ""), ("other:sequence", "1"), ("smol", "2"), ("absent", "")]
        self.assertEqual([self.client.is_model_ready(*model) for model in models], [True, True, False, False])
        server = self.client.get_server_metadata()
        self.assertEqual(server.name, "baton")
        self.assertIn("sequence", server.extensions)

    def test_metadata_has_the_batch_dimension_and_the_config_does_not(self) -> None:
        metadata, config = self.client.get_model_metadata("smol"), self.client.get_model_config("smol").config
        for inputs, outputs in [(metadata.inputs, metadata.outputs), (config.input, config.output)]:
            self.assertEqual(([it.name for it in inputs], [it.name for it in outputs]), (INPUTS, OUTPUTS))
        self.assertEqual((metadata.inputs[0].datatype, metadata.inputs[0].shape), ("BYTES", [-1, 1]))
        self.assertEqual((config.max_batch_size, config.input[0].dims, config.output[4].dims), (256, [1], [-1]))
        self.assertEqual([it.optional for it in config.input], [False] + [True] * 9)

    def test_the_config_declares_control_inputs_and_state(self) -> None:
        config = self.client.get_model_config("smol", as_json=True)["config"]
        types = [it["data_type"] for it in config["input"]]
        self.assertEqual(types[5:], ["TYPE_BOOL"] * 5)
        self.assertEqual(types[:5], ["TYPE_STRING", "TYPE_BOOL", "TYPE_STRING", "TYPE_BOOL", "TYPE_INT32"])
        batching = config["sequence_batching"]
        self.assertEqual(batching["max_sequence_idle_microseconds"], "600000000")
        flag = {"bool_false_true": [False, True]}
        self.assertEqual(
            {it["name"]: it["control"] for it in batching["control_input"]},
            {
                # START is the default kind.
                "sequence_start": [flag],
                "sequence_end": [{"kind": "CONTROL_SEQUENCE_END", **flag}],
                "sequence_ready": [{"kind": "CONTROL_SEQUENCE_READY", **flag}],
                "sequence_id": [{"kind": "CONTROL_SEQUENCE_CORRID", "data_type": "TYPE_STRING"}],
            },
        )
        empty = {"name": "empty", "data_type": "TYPE_UINT32", "dims": ["0"], "zero_data": True}
        state = {"input_name": "history_input", "output_name": "history", "data_type": "TYPE_UINT32", "dims": ["-1"]}
        self.assertEqual(batching["state"], [{**state, "initial_state": [empty]}])

    def test_a_suffix_gives_one_kind_of_model(self) -> None:
        for suffix, want in [
            ("batch", (256, False, False)),
            ("sequence", (256, True, False)),
            ("decoupled", (0, False, True)),
        ]:
            config = self.client.get_model_config(f"smol:{suffix}").config
            decoupled = config.model_transaction_policy.decoupled
            self.assertEqual((config.max_batch_size, config.HasField("sequence_batching"), decoupled), want)

    def test_unknown_models(self) -> None:
        with self.refused('"absent" is not served', "NOT_FOUND"):
            self.client.get_model_config("absent")
        with self.refused("only version is 1", "NOT_FOUND"):
            self.client.get_model_metadata("smol", "2")
        with self.refused("", "UNIMPLEMENTED"):
            self.client.load_model("smol")


class Infer(Case):
    def test_an_unstreamed_answer_starts_with_its_prompt(self) -> None:
        result = self.infer(tensors(text_input=[COUNT]), "other", request_id="a")
        self.assertEqual((result.get_response().id, result.get_response().model_name), ("a", "other"))
        self.assertEqual(result.as_numpy("text_output").shape, (1,))
        self.assertEqual((texts(result), texts(result, "finish_reason")), ([COUNT + COUNTED], ["length"]))
        self.assertEqual([result.as_numpy(name).item() for name in OUTPUTS[2:4]], [14, 6])

    def test_return_inputs_choose_the_outputs(self) -> None:
        result = self.infer(tensors(text_input=[COUNT], return_finish_reason=[True], return_logprobs=[False]))
        self.assertEqual([it.name for it in result.get_response().outputs], ["text_output", "finish_reason"])
        self.assertEqual(texts(result, "finish_reason"), ["length"])

    def test_sampling_parameters_replace_the_request_parameters(self) -> None:
        for sampling, want in [
            ({"temperature": "0", "max_tokens": "2"}, " 6"),
            ({"top_k": 1, "stop": "8"}, " 6, 7, "),
            ({"temperature": 0}, " 6, 7, 8, 9, 10,"),
        ]:
            inputs = [*answer_only(COUNT), tensor("sampling_parameters", [[json.dumps(sampling)]])]
            self.assertEqual(texts(self.infer(inputs)), [want])

    def test_each_request_gets_its_own_rows(self) -> None:
        def batch(rows: range) -> list[Any]:
            prompts = [[f"{row}, {row + 1}, {row + 2}, {row + 3},"] for row in rows]
            return tensors(text_input=prompts, max_tokens=[[2 + row % 2] for row in rows])

        batches = {"a": range(0, 2), "b": range(2, 3), "c": range(3, 6)}
        self.start_stream()
        for name, rows in batches.items():
            self.send(batch(rows), "smol:batch", request_id=name)
        results = {result.get_response().id: result for result in [self.event() for _ in batches]}
        alone = [texts(self.infer(batch(range(row, row + 1))))[0] for row in range(6)]
        self.assertEqual(alone[1], "1, 2, 3, 4, 5,")
        for name, rows in batches.items():
            self.assertEqual(results[name].as_numpy("text_output").shape, (len(rows), 1))
            self.assertEqual(texts(results[name]), [alone[row] for row in rows])
            self.assertEqual(results[name].as_numpy("num_output_tokens").tolist(), [[2 + row % 2] for row in rows])

    def test_tensors_resolve_by_ordinal_and_path(self) -> None:
        for text, limit, output in [
            ("INPUT__0", "INPUT__4", "OUTPUT__0"),
            ("ARGS[0]", "KWARGS[max_tokens]", "RESULT"),
            ("prompt__0", "max_tokens__4", "answer__0"),
        ]:
            result = self.infer([tensor(limit, [[2]]), tensor(text, [[COUNT]])], outputs=asked(output))
            self.assertEqual([it.name for it in result.get_response().outputs], [output])
            self.assertEqual(texts(result, output), [COUNT + " 6"])

    def test_bad_inputs(self) -> None:
        text = {"text_input": [["a"]]}
        rows: list[tuple[dict[str, Any], str]] = [
            ({"text_input": [["a"]] * 257}, "batch-size must be <= 256"),
            ({"text_input": [["a"], ["b"]], "max_tokens": [[1]]}, "batch size does not match other inputs"),
            ({"text_input": [["a", "b"]]}, "unexpected shape for text_input"),
            ({"text_input": [[1]]}, "text_input must be BYTES"),
            ({"text_input": [[b"\xff"]]}, "not UTF-8"),
            ({"max_tokens": [[1]]}, "text_input is missing"),
            ({**text, "INPUT__0": [["b"]]}, "given twice"),
            ({**text, "INPUT__10": [["b"]]}, "unexpected inference input"),
            ({**text, "sequence_start": [[True]]}, "the server fills"),
            ({**text, "max_tokens": [[-1]]}, "max_tokens"),
            ({**text, "sampling_parameters": [["{"]]}, "sampling_parameters"),
            ({**text, "sampling_parameters": [['{"n": 2}']]}, "n is supported only as 1"),
            ({**text, "sampling_parameters": [['{"logprobs": 21}']], "return_logprobs": [[True]]}, "logprobs"),
            ({"text_input": [["a"], ["b"]], "return_logprobs": [[True], [False]]}, "the same in every row"),
            ({"text_input": [["a"], ["b"]], "sampling_parameters": [[""], ['{"top_p": 7}']]}, "top_p"),
        ]
        for inputs, fragment in rows:
            with self.subTest(fragment), self.refused(fragment):
                self.infer(tensors(**inputs))
        for output, fragment in [("logits", "unexpected inference output"), ("history", "set sequence_id")]:
            with self.subTest(fragment), self.refused(fragment):
                self.infer(tensors(**text), outputs=asked(output))
        with self.refused("send long ones in sampling_parameters"):
            self.infer(tensors(**text), parameters={"stop": "a" * 70_000})
        with self.refused("deadline", "DEADLINE_EXCEEDED"):
            self.infer(tensors(**text), parameters={"max_tokens": 4000, "ignore_eos": True}, timeout=1)

    def test_what_is_decoupled_needs_a_stream(self) -> None:
        for model, stream in [("smol", True), ("smol:decoupled", False)]:
            with self.refused("use ModelStreamInfer", "UNIMPLEMENTED"):
                self.infer(tensors(text_input=["a"], stream=[stream]), model)


class Streams(Case):
    def test_text_comes_as_deltas(self) -> None:
        self.start_stream()
        for model, ends_empty in [("smol", False), ("smol:decoupled", True)]:
            inputs = tensors(text_input=[COUNT], stream=[True])
            self.send(inputs, model, request_id=model, enable_empty_final_response=ends_empty)
            results = self.until_final()
            self.assertEqual({result.get_response().id for result in results}, {model})
            if ends_empty:
                self.assertEqual(len(results.pop().get_response().outputs), 0)
            self.assertEqual("".join(texts(result)[0] for result in results), COUNTED)
            self.assertEqual(texts(results[-1], "finish_reason"), ["length"])

    def test_each_response_has_what_the_return_inputs_ask_for(self) -> None:
        self.start_stream()
        returns = {f"return_{name}": [True] for name in RETURNED}
        self.send(tensors(text_input=[COUNT], stream=[True], **returns), parameters={**GREEDY, "logprobs": "2"})
        results, text, total = self.until_final(), "", 0.0
        for result in results:
            self.assertEqual(texts(result, "finish_reason"), ["length" if is_final(result) else "None"])
            positions = json.loads(texts(result, "logprobs")[0])
            self.assertEqual([result.as_numpy(name).item() for name in RETURNED[3:]], [14, len(positions)])
            for position in positions:
                best, second = position.values()
                self.assertEqual((best["rank"], second["rank"]), (1, 2))
                text, total = text + best["decoded_token"], total + best["logprob"]
            self.assertAlmostEqual(result.as_numpy("cumulative_logprob").item(), total, places=5)
        self.assertEqual(text, COUNTED)
        whole = self.infer(answer_only(COUNT), outputs=asked("cumulative_logprob"))
        self.assertEqual(whole.as_numpy("cumulative_logprob"), results[-1].as_numpy("cumulative_logprob"))

    def test_a_batch_streams_row_by_row(self) -> None:
        self.start_stream()
        self.send(tensors(text_input=[[COUNT]] * 2, stream=[[True]] * 2, max_tokens=[[6], [2]]))
        rows = zip(*(texts(result) for result in self.until_final()), strict=True)
        self.assertEqual(["".join(row) for row in rows], [COUNTED, " 6"])

    def test_a_failure_leaves_the_stream_open(self) -> None:
        self.start_stream()
        self.send(tensors(text_input=["a"], stream=[True], exclude_input_in_output=[False]))
        self.assertIn("exclude_input_in_output cannot be false", self.event().message())
        self.send(answer_only(COUNT))
        self.assertEqual([texts(result) for result in self.until_final()], [[COUNTED]])

    def test_a_header_makes_a_failure_end_the_stream(self) -> None:
        self.start_stream(headers={"triton_grpc_error": "true"})
        self.send(answer_only("a"), "absent")
        self.assertEqual(self.event().status(), "StatusCode.NOT_FOUND")


class Sequences(Case):
    def test_requests_run_in_order_on_the_history(self) -> None:
        self.start_stream()
        # 7 and "7" are two sequences.
        plans: dict[int | str, list[str]] = {7: [COUNT, " 8,", " 1"], "7": ["a, b, c, d,", " k,", " z"]}
        for turn in range(3):
            for sequence, prompts in plans.items():
                flags = {"sequence_id": sequence, "sequence_start": turn == 0, "sequence_end": turn == 2}
                more = {"request_id": f"{sequence!r} {turn}", "outputs": asked("text_output", "OUTPUT__4")}
                self.send(answer_only(prompts[turn]), "smol:sequence", **flags, **more)
        results = {result.get_response().id: result for result in [self.event() for _ in range(6)]}
        for sequence, prompts in plans.items():
            names = [f"{sequence!r} {turn}" for turn in range(3)]
            self.assertEqual([name for name in results if name in names], names)
            text = ""
            history: list[int] = []
            for name, prompt in zip(names, prompts, strict=True):
                stateless = self.infer(tensors(text_input=[text + prompt]))
                text += prompt + texts(results[name])[0]
                self.assertEqual([text], texts(stateless))
                [longer] = results[name].as_numpy("OUTPUT__4").tolist()
                self.assertEqual(longer[: len(history)], history)
                self.assertEqual(len(longer), stateless.as_numpy("num_input_tokens").item() + GREEDY["max_tokens"])
                history = longer
            with self.refused("must specify the START flag"):
                self.infer(answer_only("a"), sequence_id=sequence)

    def test_start_restarts_and_a_refusal_loses_nothing(self) -> None:
        self.infer(answer_only("Something else"), sequence_id=8, sequence_start=True)
        self.assertEqual(texts(self.infer(answer_only(COUNT), sequence_id=8, sequence_start=True)), [COUNTED])
        with self.refused("top_p"):
            self.infer(answer_only("a"), sequence_id=8, sequence_end=True, parameters={"top_p": 7.0})
        result = self.infer(answer_only(" 8,"), "other", sequence_id=8, sequence_end=True)
        self.assertEqual(result.as_numpy("num_input_tokens").item(), 14 + 6 + 3)

    def test_one_request_may_be_a_whole_sequence(self) -> None:
        flags: dict[str, Any] = {"sequence_id": 9, "sequence_start": True, "sequence_end": True}
        self.assertEqual(self.infer(answer_only(COUNT), outputs=asked("history"), **flags).as_numpy("history").size, 20)
        with self.refused("must specify the START flag"):
            self.infer(answer_only("a"), sequence_id=9)

    def test_bad_sequences(self) -> None:
        with self.refused("non-zero or non-empty correlation ID"):
            self.infer(answer_only("a"), "smol:sequence")
        with self.refused("must specify batch-size 1"):
            self.infer(tensors(text_input=[["a"], ["b"]]), sequence_id=10, sequence_start=True)
        with self.refused("keeps no sequences"):
            self.infer(answer_only("a"), "smol:batch", sequence_id=10, sequence_start=True)
        with self.refused("sequence_id is too long"):
            self.infer(answer_only("a"), sequence_id="x" * 300, sequence_start=True)


if __name__ == "__main__":
    unittest.main()
