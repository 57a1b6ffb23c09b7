"""The reader and the figures, against ExecuTorch's own view of the same programs."""

import dataclasses
import json
import subprocess
import sys

import checker_cases as cases
import pytest
from executorch.exir import schema
from parameterized import parameterized

from unclone.backends.checker import check
from unclone.backends.pte import InvalidProgram, Tensor, read_program
from unclone.backends.pte.delegate_blobs import xnnpack_graph
from unclone.backends.pte.stats import arena_map, inspect_pte, list_instructions


@parameterized.expand(["pieces", "dynamic", "stateful", "branching", "delegated"])
def test_reader_sees_what_was_emitted(name):
    plan = getattr(cases, name).plan()
    method = read_program(plan.buffer()).methods["forward"]
    assert (list(method.inputs), list(method.outputs)) == (plan.inputs, plan.outputs)
    assert list(method.arenas.values()) == plan.method.non_const_buffer_sizes[1:]
    for read, emitted in zip(method.instructions, plan.instructions, strict=True):
        assert list(read.args) == getattr(emitted.instr_args, "args", list(read.args))
    for read, value in zip(method.values, (v.val for v in plan.method.values), strict=True):
        assert isinstance(read, Tensor) == isinstance(value, schema.Tensor)
        if isinstance(read, Tensor):
            assert (list(read.shape), read.data_index) == (value.sizes, value.data_buffer_idx)
            assert read.offset == getattr(value.allocation_info, "memory_offset", 0)
        elif isinstance(value, schema.Int):
            assert read == value.int_val


def test_constants_are_views_of_the_file():
    buffer = cases.chain.plan().buffer()
    data = read_program(buffer).constants[1]
    assert data.obj is buffer
    assert data[:64] == cases.chain.buffers["weight"].numpy().tobytes()


def test_xnnpack_graph():
    method = read_program(cases.delegated.plan().buffer()).methods["forward"]
    graph = xnnpack_graph(method.delegates[0].blob)
    kinds = [node["xnode_union_type"] for node in graph["xnodes"]]
    assert kinds[:2] == ["XNNMultiply", "XNNFullyConnected"]
    assert (len(graph["input_ids"]), len(graph["output_ids"])) == (4, 3)
    for blob in (b"", method.delegates[0].blob[:100]):
        with pytest.raises(InvalidProgram, match="XNNPACK"):
            xnnpack_graph(blob)


def test_a_delegate_is_read_as_its_dataclasses_were_written():
    from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn
    from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as writer

    tensor = xnn.XNNTensorValue(xnn.XNNDatatype.xnn_datatype_qint8, 2, [3, 4], 0, 2**32 - 1, 0, 7)
    # This one's place in the schema's union is not its place in the dataclasses' union.
    layer = xnn.XNNConvTranspose2d(*range(20))
    graph = xnn.XNNGraph(
        "0",
        [xnn.XNode(layer, 5, xnn.OutputMinMax(-1 - 2**-20, "inf"))],
        [xnn.XValue(xnn.XNNQuantizedTensorValue(tensor, xnn.PerTensorQuant(0.25, -3)))],
        *(1, [7], [7], [xnn.ConstantDataOffset(2**40, 0, "key")]),
    )
    read = xnnpack_graph(writer.serialize_xnnpack_binary(graph, bytearray()))
    assert read["xnodes"] == [
        {
            "xnode_union_type": "XNNConvTranspose2d",
            "xnode_union": dataclasses.asdict(layer),
            "debug_handle": 5,
            "output_min_max": {"output_min": -1 - 2**-20, "output_max": float("inf")},
        }
    ]
    assert read["xvalues"][0]["xvalue_union"] == {
        "tensor_value": dataclasses.asdict(tensor) | {"datatype": "xnn_datatype_qint8"},
        "quant_params_type": "PerTensorQuant",
        "quant_params": {"scale": 0.25, "zero_point": -3},
    }
    assert read["constant_data"] == [{"offset": 2**40, "size": 0, "named_key": "key"}]


@pytest.mark.parametrize("command", ["inspect", "check"])
def test_a_command_reads_a_delegate_without_torch(command, tmp_path):
    (file := tmp_path / "model.pte").write_bytes(cases.delegated.plan().buffer())
    script = (
        "import sys; from unclone.scripts.cli import main; "
        f"assert main({[command, str(file)]}) == 0; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@parameterized.expand(
    [
        ("empty", lambda pte: b"", "empty"),
        ("foreign", lambda pte: b"PK\x03\x04" * 20, "not an ExecuTorch program"),
        ("header_only", lambda pte: pte[:12], "truncated"),
        ("half", lambda pte: pte[: len(pte) // 2], "truncated"),
        ("last_weight_byte_missing", lambda pte: pte[:-1], "truncated"),
    ]
)
def test_bad_bytes(_, spoil, message):
    for function in (read_program, inspect_pte, check):
        with pytest.raises(InvalidProgram, match=message):
            function(spoil(cases.chain.plan().buffer()))


@parameterized.expand(["stateful", "scanning"])
def test_any_damaged_byte_gives_a_result_or_invalid_program(name):
    buffer, refused = getattr(cases, name).plan().buffer(), 0
    for position in range(0, len(buffer), 5):
        damaged = buffer[:position] + bytes([buffer[position] ^ 5]) + buffer[position + 1 :]
        for function in (inspect_pte, check):
            try:
                function(damaged)
            except InvalidProgram:
                refused += 1
    assert refused


def test_copies_and_their_bytes():
    buffer = cases.stateful.plan().buffer()
    stats = inspect_pte(buffer)
    assert (stats.instructions, stats.delegate_calls, stats.file_size) == (7, 0, len(buffer))
    assert (stats.copies, stats.bytes_copied) == (3, 64 + 64 + 16)
    written = json.loads(json.dumps(dataclasses.asdict(stats)))["methods"][0]["operators"]
    assert written["aten::copy_"] == {"count": 2, "bytes": 80, "is_copy": True}


def test_update_in_place_counts_its_values_and_a_view_nothing():
    plan = cases.stateful.plan()
    args = plan.drop("index_put").instr_args.args
    plan.insert(0, "aten::index_put_", *args[:4], args[0])
    assert list_instructions(plan.buffer())[0].bytes == 16
    operators = inspect_pte(cases.dynamic.plan().buffer()).methods[0].operators
    assert not operators["executorch_prim::et_view.default"].is_copy
    assert operators["aten::unsqueeze_copy.out"].bytes == 8 * 4 * 4


def test_delegate_inputs_and_outputs():
    plan = cases.delegated.plan()
    for backend in ("XnnpackBackend", "OtherBackend"):
        plan.method.delegates[0].id = backend
        (call,) = list_instructions(plan.buffer())
        assert (call.op, len(call.inputs), len(call.outputs)) == (backend, 4, 3)


def test_methods_share_arenas():
    stats = inspect_pte(cases.shared_state.plan().buffer())
    assert stats.arena == max(method.arenas[1] for method in stats.methods) + 16


def test_peak_counts_shared_bytes_once():
    plan = cases.layouts.plan().spread()
    assert inspect_pte(plan.buffer()).methods[0].peak_live == 2 * 96
    for name in ("sin", "_clone_dim_order", "cos"):
        plan.place(plan.result(name), on=plan.inputs[0])
    assert inspect_pte(plan.buffer()).methods[0].peak_live == 96


def test_arena_map():
    plan = cases.stateful.plan()
    lifetimes = [
        (r.producer, r.size, r.first, r.last) for r in arena_map(plan.buffer()).occupants()
    ]
    assert lifetimes[:2] == [("state", 64, 0, 6), ("state", 16, 0, 6)]
    assert ("input", 8, 0, plan.position("index_put")) in lifetimes
    made, read = plan.position("index_put"), max(plan.position("cos"), plan.position("copy_"))
    assert ("aten::index_put.out", 64, made, read) in lifetimes
    with pytest.raises(ValueError, match="the program has forward"):
        arena_map(plan.buffer(), "backward")


def test_loop_operand_lives_through_the_loop():
    plan = cases.mapping.plan()
    (region,) = (r for r in arena_map(plan.buffer()).occupants() if r.producer == "aten::exp.out")
    assert region.last == plan.position("jumpfalse")
