"""The grid's forward pass, against the attention of ONNX Runtime and of OpenVINO.

Each runtime has its own threads, which spin for a while after a call. So each is timed in a run of
calls of its own, and they do not take turns call by call.
"""

import onnxruntime
import openvino
import torch
from onnx import TensorProto, helper
from openvino import opset13

from benchmarks.cases import draw, grid
from benchmarks.race import race, report, summarise


def onnx_runtime(inputs, is_causal):
    """The standard `Attention` operator."""
    arrays = dict(zip(("q", "k", "v", "mask"), (x.numpy() for x in inputs), strict=False))
    declared = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)
        for name, x in arrays.items()
    ]
    node = helper.make_node("Attention", list(arrays), ["out"], is_causal=int(is_causal))
    out = helper.make_tensor_value_info("out", TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "attention", declared, [out])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: torch.from_numpy(session.run(None, arrays)[0])


def open_vino(inputs, is_causal):
    """`ScaledDotProductAttention`, with no copies of its inputs or its output."""
    parameters = [opset13.parameter(list(x.shape), openvino.Type.f32) for x in inputs]
    node = opset13.scaled_dot_product_attention(*parameters, causal=is_causal)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.compile_model(openvino.Model([node], parameters), "CPU", settings)
    arrays = [x.numpy() for x in inputs]
    return lambda: torch.from_numpy(compiled(arrays, share_inputs=True, share_outputs=True)[0])


def main():
    ratios = []
    for shape, case in grid():
        q, k, v = draw(shape)
        allowed, is_causal = case.dense(), case.kind == "causal"
        additive = torch.where(allowed, 0.0, torch.finfo(torch.float32).min)
        full_rows = additive.expand(-1, -1, shape[2], -1).contiguous()  # ONNX broadcasts no rows
        masks = {"ONNX Runtime": full_rows, "OpenVINO": additive}
        attend = case.keyspan()
        runners = {"keyspan": lambda attend=attend, inputs=(q, k, v): attend(*inputs)}
        for name, build in (("ONNX Runtime", onnx_runtime), ("OpenVINO", open_vino)):
            runners[name] = build((q, k, v) if is_causal else (q, k, v, masks[name]), is_causal)
        sees = allowed.any(-1, keepdim=True)  # the others give an average where a row sees nothing
        expected = runners["keyspan"]()
        for runner in runners.values():
            torch.testing.assert_close(runner().where(sees, 0), expected, rtol=0, atol=1e-4)
        times = {name: race({name: runner}, rounds=8)[name] for name, runner in runners.items()}
        ratios.append(report(f"{shape} {case.kind}", times))
    summarise("forward", ratios)
