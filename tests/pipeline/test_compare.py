import onnx
import pytest
from graphs import cnn, in_formats, inputs_for, mlp, run, transformer
from onnxruntime import quantization
from scipy.special import rel_entr, softmax

import onnxmpq


@pytest.mark.parametrize(("source", "layer"), [(cnn, "make_b"), (cnn, "make_c"), (transformer, "make_u")])
def test_the_one_coarse_layer_is_named_and_the_error_is_onnxruntimes(tmp_path, source, layer):
    other, data = (
        in_formats(source(), tmp_path, {"*": "w8a32", layer: "w3a32"}, effort="fast", max_size="90%").model,
        inputs_for(source(), 32, 7),
    )
    found = onnxmpq.compare(source(), other, data)
    kl = rel_entr(*(softmax(run(model, data).astype(float), -1) for model in (source(), other))).sum(-1).mean()
    assert found["quantized"]["error"] == pytest.approx(kl, rel=0.02)
    assert (found["layers"][0]["name"], found["layers"][0]["share"] > 0.8) == (layer, True)


@pytest.mark.parametrize("style", ["QDQ", "QOperator"])
def test_another_tools_file_is_judged(tmp_path, style):
    """One large weight in a channel that nothing reads ruins that layer's per-tensor scale."""
    model, data = cnn(), inputs_for(cnn(), 32)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, place, value in ("wd", 0, 0), ("bd", 0, 0), ("wb", (0, 0, 0, 0), 25):
        (array := onnx.numpy_helper.to_array(weights[name]).copy())[place] = value
        weights[name].raw_data = array.tobytes()

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([data])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(model, source := tmp_path / "float.onnx")
    settings = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(
        source, other := tmp_path / "int8.onnx", Reader(), quantization.QuantFormat[style], **settings
    )
    found = onnxmpq.compare(source, other, data)
    worst = found["layers"][0]
    assert "make_b" in [worst["name"], *worst["with"]]
    assert "make_b" in str(found)


def test_a_model_against_itself_and_against_a_stranger():
    assert onnxmpq.compare(mlp(), mlp(), inputs_for(mlp(), 8))["quantized"]["error"] == pytest.approx(0, abs=1e-7)
    with pytest.raises(onnxmpq.InputError, match="other inputs or outputs"):
        onnxmpq.compare(mlp(), transformer(), inputs_for(mlp(), 8))
