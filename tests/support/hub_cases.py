"""Judges what `unclone lower hf:` makes of a tiny model, against transformers' own forward.

It has inputs and a comparison of its own, since the command's check is among the things on trial.
"""

import contextlib
import copy
import io
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tiny_architectures import tiny_model
from torch.utils._pytree import tree_leaves

from unclone.backends import Runner
from unclone.backends.pte import read_program
from unclone.fx_passes.core.errors import UncloneError
from unclone.scripts import cli
from unclone.scripts.huggingface import export
from unclone.scripts.huggingface.options import (
    IMAGES_AND_TEXTS,
    IMAGES_IN_TEXT,
    SENTENCES,
    TASKS,
    TEXT_TO_SPEECH,
    HuggingFaceOptions,
)

RIGHT, REFUSED, WRONG, FAILS = "right", "refused by name", "wrong", "fails"
# The command found a difference from transformers, and wrote no file.
STOPPED = "stopped by the check"
# Refused by name too. The model needs more inputs than `hf:` gives, or its tiny sizes do not fit.
NOT_RUN = "refused, as transformers fails too"
# The rules for shrinking give no model.
NOT_BUILT = "not built"
STATUSES = (RIGHT, REFUSED, NOT_RUN, STOPPED, WRONG, FAILS, NOT_BUILT)

GENERATION, TRANSLATION = "text-generation", "text2text-generation"
SPEECH = "automatic-speech-recognition"
_TOKENS, _SAMPLES = 24, 4000


class HubCase(NamedTuple):
    model_type: str
    task: str
    qlinear: str | None = None
    qembedding: str | None = None
    backend: str = "xnnpack"
    # Enough for attention over the filled part.
    slots: int = 128


def _auto_classes(task):
    speech = [transformers.AutoModelForSpeechSeq2Seq] * (task == SPEECH)
    return [*speech, getattr(transformers, TASKS[task][0])]


def _model_types(auto_class):
    return auto_class._model_mapping._model_mapping.keys()


def hub_cases(every_task):
    """Each architecture as each kind of model that it can be, with one head or with all."""
    served = {task: {t for c in _auto_classes(task) for t in _model_types(c)} for task in TASKS}
    bodies = (GENERATION, TRANSLATION, "feature-extraction", SENTENCES)
    # The few vision-language models that are covered have tests of their own.
    heads = [task for task in TASKS if task not in (*bodies, IMAGES_IN_TEXT)]
    for model_type in sorted(set().union(*served.values())):
        tasks = [t for t in (GENERATION, TRANSLATION) if model_type in served[t]]
        others = [t for t in (*heads, "feature-extraction") if model_type in served[t]]
        if not every_task:
            # A decoder's other heads have the body that generation tries.
            others = [t for t in others if not tasks or t in ("fill-mask", SPEECH)][:1]
        yield from (HubCase(model_type, task) for task in tasks + others)


def _auto_class(case):
    return next(c for c in _auto_classes(case.task) if case.model_type in _model_types(c))


def build(case, fewest_layers=False):
    model = tiny_model(case.model_type, _auto_class(case), case.task == GENERATION, fewest_layers)
    if case.task == GENERATION:
        model(_tokens(3), use_cache=False)
    elif case.task == TRANSLATION and model.main_input_name == "input_ids":
        model(_tokens(3), decoder_input_ids=_tokens(2))
    return model


def _as_saved(model, case):
    """Some weights, such as Marian's positions, are not saved but made anew."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return copy.deepcopy(_auto_class(case).from_pretrained(folder))


def _options(case, model):
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    tokens = case.slots if case.task == GENERATION else _TOKENS
    lengths = {"input_values": _SAMPLES, "pixel_values": None}
    length = lengths.get(
        str(model.main_input_name), positions if 0 < positions < tokens else tokens
    )
    vision = getattr(model.config, "vision_config", None) or model.config
    takes_any_size = length is None and not getattr(vision, "image_size", None)
    size = 64 if takes_any_size else None
    return HuggingFaceOptions(case.task, length, image_size=size)


def _quantization_flags(case):
    given = {"qlinear": case.qlinear, "qembedding": case.qembedding}
    return [f"--{flag}={scheme}" for flag, scheme in given.items() if scheme]


def _tokens(count):
    return torch.randint(3, 30, (1, count))


def _generation(model, run, takes_several):
    for edges in ((0, 9, 10, 11, 14, 15), (0, 1, 2, 4)):
        tokens, edges = _tokens(edges[-1]), edges if takes_several else range(edges[-1] + 1)
        logits = [run("forward", tokens[:, a:b], torch.arange(a, b)) for a, b in pairwise(edges)]
        yield torch.cat(logits, 1), model(tokens, use_cache=False).logits


def _translation(model, run):
    for length in (13, 1, 4):
        source, target = _tokens(length), _tokens(8)
        if model.main_input_name != "input_ids":
            source = torch.randn(
                1, model.config.num_mel_bins, 2 * model.config.max_source_positions
            )
        encoded = run("encoder", source)
        logits = [run("text_decoder", target[:, [i]], encoded, torch.tensor([i])) for i in range(8)]
        yield torch.cat(logits, 1), model(source, decoder_input_ids=target).logits


def _single_call(model, run, shapes):
    """`shapes` are those of the file's inputs, at their largest."""
    if model.main_input_name == "input_ids":
        values = (_tokens(13), (torch.arange(13) < 10).long()[None], torch.arange(13)[None] // 7)
        names = ("input_ids", "attention_mask", "token_type_ids")[: len(shapes)]
        given = dict(zip(names, values, strict=False))
    else:
        given = {model.main_input_name: torch.randn(shapes[0])}
    actual, outputs = run("forward", *given.values()), model(**given, return_dict=True)
    names = [n for n in ("start_logits", "end_logits", "logits", "pred_boxes") if n in outputs]
    results = actual if isinstance(actual, tuple) else (actual,)
    yield from zip(results, tree_leaves([outputs[name] for name in names or [0]]), strict=True)


def _pairing(model, run, shapes):
    image, text, mask = torch.randn(shapes[0]), _tokens(13), (torch.arange(13) < 10).long()[None]
    outputs = model(pixel_values=image, input_ids=text, attention_mask=mask)
    yield run("image_encoder", image), outputs.image_embeds
    yield run("text_encoder", text, mask), outputs.text_embeds


def _speech(model, run):
    """Without noise, since the file draws other numbers."""
    model.noise_scale = model.noise_scale_duration = 0.0
    for tokens in map(_tokens, (13, 4)):
        yield run("forward", tokens, torch.tensor(0.0)), model(tokens).waveform


def _through_the_command(model, options, case):
    """A function that calls the file's methods, and the shapes of its first method's inputs."""
    flags = [f"--{name}={value}" for name, value in vars(options).items() if value]
    flags += ["--backend", case.backend, *_quantization_flags(case)]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        path = Path(folder, "out.pte")
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            status = cli.main(["lower", f"hf:{folder}", "-o", str(path), *flags])
        if status:
            assert not path.exists()
            raise UncloneError(errors.getvalue().rpartition("unclone: error: ")[2])
        buffer = path.read_bytes()
    methods = read_program(buffer).methods
    first = methods.get("forward") or methods.get("encoder") or methods["image_encoder"]
    return Runner(buffer).run, [first.tensor(index).shape for index in first.inputs]


def _through_the_wrapper(model, options):
    hub = export.HubModel(model, options.task, options)
    hub.expectation().check(run := hub.wrapped.run)
    first = next(iter(hub.wrapped.methods.values()))
    if options.task == GENERATION and first.dynamic_shapes:
        return run, [(1, options.max_seq_len)]
    return run, [example.shape for example in first.inputs]


def _kind_of_refusal(message, model_type):
    if "does not match" in message:
        return FAILS if "gives no result" in message or "runtime failed" in message else STOPPED
    if f"this {model_type} model" not in message:
        return FAILS
    return NOT_RUN if "fails in transformers itself" in message else REFUSED


@torch.no_grad()
def judge(case, lowers=True):
    """A status and its symptom. Unless it `lowers`, the module that would be exported is judged."""
    assert lowers or not _quantization_flags(case), "quantization comes after export"
    try:
        model = build(case, fewest_layers=lowers)
        reference = _as_saved(model, case) if lowers else build(case)
    except Exception as error:
        return NOT_BUILT, f"{type(error).__name__}: {error}"
    options = _options(case, model)
    try:
        if lowers:
            run, shapes = _through_the_command(model, options, case)
        else:
            run, shapes = _through_the_wrapper(model, options)
    except UncloneError as error:
        return _kind_of_refusal(str(error), model.config.model_type), str(error)
    if case.task == GENERATION:
        pairs = _generation(reference, run, shapes[0][1] > 1)
    elif reference.config.is_encoder_decoder and case.task in (TRANSLATION, SPEECH):
        pairs = _translation(reference, run)
    elif case.task == TEXT_TO_SPEECH:
        pairs = _speech(reference, run)
    elif case.task == IMAGES_AND_TEXTS:
        pairs = _pairing(reference, run, shapes)
    else:
        pairs = _single_call(reference, run, shapes)
    tolerance = 2e-3
    if case.qlinear or case.qembedding:
        tolerance = 0.5 if "4w" in f"{case.qlinear}{case.qembedding}" else 0.1
    for actual, expected in pairs:
        if actual.shape != expected.shape:
            return WRONG, f"has shape {list(actual.shape)}, expected {list(expected.shape)}"
        finite = expected.abs() < 1e30
        error = (actual - expected)[finite].norm() / expected[finite].norm()
        if not error < tolerance:
            return WRONG, f"is off by {error:.1e} of its norm"
    return RIGHT, ""
