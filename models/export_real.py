"""Export public models the way users do, each with inputs to calibrate on and others to test on.

    python models/export_real.py OUT IMAGES TEXT ZOO NAME...

IMAGES is a folder of photos, TEXT a file with a paragraph on each line, and ZOO the benchmarks' folder of models.
Each export imports what it needs: torch, timm and transformers; tensorflow and tf2onnx; or skl2onnx. The two speech
models need espeak-ng. A folder gets model.onnx, test/ and options.json, which names its data.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import numpy as np

CALIBRATION, TEST = 96, 24
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def download(repository, name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def write(out, feeds, **options):
    """The last feeds are for testing. The others are the data, unless `options` names some."""
    for part, chosen in {"test": feeds[-TEST:], "calib": [] if options else feeds[:-TEST]}.items():
        for index, feed in enumerate(chosen):
            (out / part).mkdir(exist_ok=True)
            np.savez(out / part / f"{index:03}.npz", **feed)
    (out / "options.json").write_text(json.dumps(options or {"data": out / "calib"}, default=str))


def export(out, module, feed, outputs, **settings):
    import torch

    arguments = tuple(map(torch.from_numpy, feed.values()))
    torch.onnx.export(
        module.eval(), arguments, out / "model.onnx", input_names=list(feed), output_names=outputs, **settings
    )


def wrapped(model, call):
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return call(self.model, *inputs)

    return Wrapper()


def photos(side):
    from PIL import Image

    files = sorted(IMAGES.iterdir())[: CALIBRATION + TEST]
    pixels = np.stack([Image.open(file).convert("RGB").resize((side, side), Image.BILINEAR) for file in files]) / 255
    return files, ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32).transpose(0, 3, 1, 2)


def paragraphs(out, repository, length):
    """Token ids for all, with the calibration paragraphs and the tokenizer left in `out`."""
    from tokenizers import Tokenizer

    lines = [" ".join(line.split()[:length]) for line in TEXT.read_text("utf-8").splitlines()[: CALIBRATION + TEST]]
    (out / "calib.txt").write_text("\n".join(lines[:-TEST]), "utf-8")
    tokenizer = Tokenizer.from_file(
        shutil.copyfile(download(repository, "tokenizer.json"), out / "tokenizer.json").as_posix()
    )
    tokenizer.no_padding()
    return [np.array([tokenizer.encode(line).ids]) for line in lines]


def phonemes():
    table = json.loads(download("rhasspy/piper-voices", f"{VOICE}.json").read_text("utf-8"))["phoneme_id_map"]
    for line in TEXT.read_text("utf-8").splitlines()[: CALIBRATION + TEST]:
        words = " ".join([word for word in line.split() if word.isalpha()][:8])
        sounds = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us", words], text=True).strip()
        ids = [id_ for sound in f"^{sounds}" if sound in table for id_ in table[sound] + table["_"]] + table["$"]
        yield {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0.667, 1, 0.8])}


def dynamo(out):
    import timm

    files, pixels = photos(224)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    export(out, model, {"image": pixels[:2]}, ["logits"], dynamic_shapes=({0: "batch"},))
    (out / "photos").mkdir(exist_ok=True)
    for file in files[:-TEST]:
        shutil.copyfile(file, out / "photos" / file.name)
    write(out, [{"image": x[None]} for x in pixels], data=out / "photos", preprocess="imagenet")


def tf2onnx(out):
    """The zoo's MobileNetV2, rebuilt channels-last in TensorFlow."""
    import onnx
    import tensorflow as tf
    from tf2onnx.convert import from_function

    graph = onnx.load(ZOO / "mobilenetv2/model.onnx").graph

    @tf.function
    def network(image):
        values = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer} | {graph.input[0].name: image}
        for node in graph.node:
            given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            x, *rest = [values[name] for name in node.input] or [None]
            if node.op_type == "Conv":
                x = tf.pad(x, [[0, 0], given["pads"][::2], given["pads"][1::2], [0, 0]])
                dense = given["group"] == 1
                kernel = rest[0].transpose(2, 3, *((1, 0) if dense else (0, 1)))
                x = (tf.nn.conv2d if dense else tf.nn.depthwise_conv2d)(x, kernel, [1, *given["strides"], 1], "VALID")
                x = tf.nn.bias_add(x, rest[1])
            elif node.op_type in ("Add", "Gemm"):
                x = x + rest[0] if node.op_type == "Add" else x @ rest[0].T + rest[1]
            elif node.op_type in ("Clip", "GlobalAveragePool"):
                x = tf.nn.relu6(x) if node.op_type == "Clip" else tf.reduce_mean(x, [1, 2])
            values[node.output[0]] = x
        return x

    from_function(network, [tf.TensorSpec([None, 224, 224, 3], name="image")], output_path=str(out / "model.onnx"))
    pixels = next(iter(np.load(ZOO / "mobilenetv2/calib.npz").values()))[: CALIBRATION + TEST]
    write(out, [{"image": x.transpose(1, 2, 0)[None]} for x in pixels])


def sklearn(out):
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = load_digits(return_X_y=True)
    x, count = x.astype(np.float32), CALIBRATION + TEST
    model = make_pipeline(StandardScaler(), MLPClassifier((256, 128), random_state=0)).fit(x[count:], y[count:])
    (out / "model.onnx").write_bytes(to_onnx(model, x[:1]).SerializeToString())
    write(out, [{"X": row[None]} for row in x[:count]])


def xenova(out):
    shutil.copyfile(download(repository := "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), out / "model.onnx")
    texts = paragraphs(out, repository, 48)
    feeds = [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in texts]
    write(out, feeds, data=out / "calib.txt", tokenizer=out / "tokenizer.json")


def piper(out):
    shutil.copyfile(download("rhasspy/piper-voices", VOICE), out / "model.onnx")
    write(out, list(phonemes()))


def whisper(out):
    """Both halves, on speech from the piper voice."""
    import onnxruntime
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    voice, heard, spoken = onnxruntime.InferenceSession(download("rhasspy/piper-voices", VOICE)), [], []
    for feed in list(phonemes())[-2 * TEST - 16 :]:
        sound = voice.run(None, feed)[0].ravel()
        sound = np.interp(np.arange(0, len(sound), 22050 / 16000), np.arange(len(sound)), sound)
        features = WhisperFeatureExtractor()(sound, sampling_rate=16000, return_tensors="pt").input_features
        with torch.no_grad():
            encoded = model.model.encoder(features)
            text = model.generate(encoder_outputs=encoded, language="en", max_new_tokens=20)
        heard.append({"input_features": features.numpy()})
        ids = np.array([[50258, 50259, 50359, 50363, *text[0]]])  # start, English, transcribe, no timestamps
        spoken.append({"input_ids": ids, "encoder_hidden_states": encoded[0].numpy()})

    def decode(model, ids, states):
        return model.proj_out(model.model.decoder(ids, encoder_hidden_states=states, use_cache=False)[0])

    encoder, decoder = out.with_name("whisper_encoder"), out.rename(out.with_name("whisper_decoder"))
    encoder.mkdir(exist_ok=True)
    export(encoder, wrapped(model, lambda m, x: m.model.encoder(x)[0]), heard[0], ["last_hidden_state"])
    export(decoder, wrapped(model, decode), spoken[0], ["logits"], dynamic_shapes=(({1: "length"}, None),))
    write(encoder, heard)
    write(decoder, spoken)


def detr(out):
    from transformers import DetrForObjectDetection

    feeds = [{"pixel_values": x[None]} for x in photos(320)[1]]
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    export(out, wrapped(model, lambda m, x: m(x)[:2]), feeds[0], ["logits", "pred_boxes"])
    write(out, feeds)


def smollm2(out):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(
        repository := "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    parts = [f"{layer}.{part}" for layer in range(model.config.num_hidden_layers) for part in ("key", "value")]

    def feed(ids, past):
        total = past + ids.shape[1]
        cache = np.zeros((1, model.config.num_key_value_heads, past, model.config.head_dim), np.float32)
        given = {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), int),
            "position_ids": np.arange(past, total)[None],
        }
        return given | {f"past_key_values.{part}": cache.copy() for part in parts}

    def step(model, ids, mask, positions, *past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    texts, free = paragraphs(out, repository, 48), torch.export.Dim.DYNAMIC
    shapes = ((*[{1: free}] * 3, *[{2: free}] * len(parts)),)
    export(
        out,
        wrapped(model, step),
        feed(texts[0], 5),
        ["logits", *(f"present.{x}" for x in parts)],
        dynamic_shapes=shapes,
    )
    write(out, [feed(ids, 0) for ids in texts], data=out / "calib.txt", tokenizer=out / "tokenizer.json")


if __name__ == "__main__":
    OUT, IMAGES, TEXT, ZOO = (Path(word).resolve() for word in sys.argv[1:5])
    for name in sys.argv[5:]:
        (OUT / name).mkdir(parents=True, exist_ok=True)
        {f.__name__: f for f in (dynamo, tf2onnx, sklearn, xenova, piper, whisper, detr, smollm2)}[name](OUT / name)
