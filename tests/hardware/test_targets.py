import pytest
from graphs import cnn, in_formats, inputs_for, loaded, run, sqnr_db, transformer

import onnxmpq
from onnxmpq import InputError
from onnxmpq.hardware.rules import broken_rules
from onnxmpq.hardware.target import built_in_targets, load_target, load_targets, target_file


@pytest.mark.parametrize("source", [cnn, transformer])
@pytest.mark.parametrize("name", built_in_targets())
def test_every_built_in_target_gives_a_verified_file(name, source):
    result, feed = onnxmpq.quantize(source(), inputs_for(source(), 64), target=name), inputs_for(source(), 32, seed=1)
    assert (result.report.target, result.report.latency_source) == (name, load_target(name).costs.source)
    assert sqnr_db(run(source(), feed), run(result.model, feed)) > 21


def edited(tmp_path, old, new, name="jetson-orin"):
    text = target_file(name).read_text("utf-8")
    assert old in text
    (path := tmp_path / "mine.toml").write_text(text.replace(old, new, 1), "utf-8")
    return path


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("memory_gbps", "memory_gpbs", "memory_gpbs"),
        ('bias = "float"', 'bias = "flaot"', "graph.bias"),
        ("weight_limit = 64", "weight_limit = 640", "kernels.0.weight_limit"),
        ("tops = 85\n", "", "kernels.0.tops"),
        ("weight_limit = 64", "weight_bits = [3]", "kernels.0.weight_bits"),
        ('name = "jetson-orin"', 'name = "../up"', "name"),
        ("[graph]", "[graph", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_target_file_is_named(tmp_path, old, new, named):
    with pytest.raises(InputError, match=named):
        load_target(edited(tmp_path, old, new))


def test_the_checker_tells_one_runtimes_graph_from_anothers(tmp_path):
    for_cpu, for_gpu = (loaded(in_formats(cnn(), tmp_path, "w8a8", t).model, False) for t in ("cpu", "nvidia-t4"))
    assert not broken_rules(for_cpu, load_target("cpu"))
    wrong = {"activations are int8", "zero points are 0", "the bias is float"}
    assert broken_rules(for_cpu, load_target("nvidia-t4")).keys() == wrong
    assert "an integer convolution's output is quantized" in broken_rules(for_gpu, load_target("cpu"))
    assert "convolutions and dense layers run on integers" in broken_rules(loaded(cnn()), load_target("ethos-u"))


def test_a_graph_that_breaks_a_rule_is_not_written(tmp_path):
    target = edited(tmp_path, "[graph]", "[graph]\nmax_opset = 15")
    with pytest.raises(InputError, match="the opset is at most 15"):
        onnxmpq.quantize(cnn(), inputs_for(cnn(), 16), target=target, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("typed", "name"), [("CPU", "cpu"), ("Jetson_Orin", "jetson-orin")])
def test_a_built_in_name_as_people_type_it(typed, name):
    assert load_target(typed).name == name


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["qualcomm-htp"], {"provider": "X"}),
        (["openvino"], {"provider": "X"}),
        (["ethos-u", "bitfusion"], {"threads": 2}),
    ],
)
def test_a_setting_that_no_target_would_use_is_refused(names, options):
    with pytest.raises(InputError, match=f"--{next(iter(options))} is for"):
        load_targets(names, **options)
    assert load_targets([*names, "cpu"], **options)[-1].costs.model_dump().items() >= options.items()
