"""Saves and loads FP8 models through Transformers. Importing this registers the quantizer."""

from __future__ import annotations

import copy
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilesieve.fp8._experts import Experts, has_fp8_form
from tilesieve.fp8._gating import fuse_mlps
from tilesieve.fp8._linear import Linear
from tilesieve.fp8._projection import Projection
from tilesieve.fp8._schemes import FORMAT_VERSION, METHOD, weight_scalings
from tilesieve.fp8._stored import StoredLayer

_SETTINGS = "tilesieve_settings"  # in a file's metadata: the layers' options that are not defaults
_DEFAULTS = {"accumulate": "precise", "batch_invariant": False}
_FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_WIDER = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@register_quantization_config(METHOD)
class Fp8Config(QuantizationConfigMixin):
    def __init__(
        self, version: int = FORMAT_VERSION, scalings: Iterable[str] = (), **others: Any
    ) -> None:
        self.quant_method: Any = METHOD
        self.version = version
        self.scalings = sorted(scalings)  # for `tilesieve tune`; loading goes by the tensors
        weight_scalings(vars(self))


class _Routes(WeightRenaming):
    """Renames exactly the keys of a table, and stays out of later saves."""

    def __init__(self, table: Mapping[str, str]) -> None:
        super().__init__("^$", "^$")
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


@register_quantizer(METHOD)
class Fp8Quantizer(HfQuantizer):
    requires_calibration = True  # so it only loads what is FP8 already

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        tensors, settings = _read_headers(kwargs.get("checkpoint_files"))
        self._settings = settings or {}
        # Our own files have settings, and the model's own names.
        conversions = get_model_conversion_mapping(model) if settings is None else []
        self._routes: dict[str, str] = {}
        for name, keys in _fp8_layers(model, tensors, conversions).items():
            own = {field: tensors[key] for field, key in keys.items()}
            layer = StoredLayer(model.get_submodule(name), own)
            model.set_submodule(name, layer)
            for field, key in keys.items():
                self._routes[key] = f"{name}.{layer.buffer_names[field]}"

    def update_weight_conversions(self, weight_conversions: list[Any], *others: Any) -> list[Any]:
        return [_Routes(self._routes), *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for name, layer in list(model.named_modules()):
            if not isinstance(layer, StoredLayer):
                continue
            try:
                built = layer.build(model.config.dtype, self._settings.get(name, {}))
            except (TypeError, ValueError) as error:
                raise ValueError(f"tilesieve cannot load {name}: {error}") from None
            model.set_submodule(name, built.train(layer.training))
        fuse_mlps(model)
        mark_converted(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Transformers without tilesieve would take FP8 values for the weights themselves, and only
        warn. Shapes that it cannot accept make that an error."""
        state, settings = model.state_dict(), {}
        for name, layer in model.named_modules():
            if isinstance(layer, Linear):
                state[f"{name}.weight"] = layer.weight[None]
            elif isinstance(layer, Experts):
                state[f"{name}.down_proj"] = state.pop(f"{name}.down.weight")[None]
                layer = layer.down
            else:
                continue
            if changed := {k: v for k in _DEFAULTS if (v := getattr(layer, k)) != _DEFAULTS[k]}:
                settings[name] = changed
        return state, {_SETTINGS: json.dumps(settings)}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def mark_converted(root: nn.Module) -> None:
    """Has `save_pretrained` of each Transformers model in `root` write its FP8 layers as such."""
    for model in root.modules():
        if not isinstance(model, PreTrainedModel):
            continue
        layers = [layer for layer in model.modules() if isinstance(layer, Projection)]
        if not layers:
            continue
        config = Fp8Config(scalings={_scaling_of(layer) for layer in layers})
        model.config.quantization_config = config
        vars(model)["hf_quantizer"] = Fp8Quantizer(config)
        # Names stay the model's own: Transformers' conversions know nothing of scales.
        vars(model)["_weight_conversions"] = []


def _scaling_of(layer: Projection) -> str:
    if layer.weight_scale.numel() <= layer.weight.shape[:-2].numel():
        return "tensor"
    return "block" if layer.by_block else "row"


def _read_headers(files: list[str] | None) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Each tensor on the meta device, and the layers' settings if the files have any."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError("tilesieve loads FP8 weights only from a checkpoint in safetensors files")
    tensors, settings = {}, None
    for file in files:
        with safe_open(file, "pt") as opened:
            settings = json.loads((opened.metadata() or {}).get(_SETTINGS, "null"))
            for key in opened.keys():  # noqa: SIM118, for it is no mapping
                view = opened.get_slice(key)
                dtype = (_FP8 | _WIDER).get(view.get_dtype(), torch.uint8)
                tensors[key] = torch.empty(view.get_shape(), dtype=dtype, device="meta")
    return tensors, settings


def _locate(
    model: Any, keys: Iterable[str], conversions: list[Any]
) -> Iterator[tuple[str, str, str]]:
    """Each key, the innermost module on its path, and the rest of it in the model's own terms."""
    modules = dict(model.named_modules())
    renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
    prefix = f"{model.base_model_prefix}."

    def split(name: str) -> tuple[str, str]:
        owner = name
        while owner not in modules:
            owner = owner.rpartition(".")[0]
        return owner, name[len(owner) :].removeprefix(".")

    for key in keys:
        renamed = rename_source_key(key, renamings, [])[0]
        readings = [
            split(n) for n in (renamed, key, prefix + renamed, renamed.removeprefix(prefix))
        ]
        yield key, *min(readings, key=lambda reading: reading[1].count("."))


def _fp8_layers(
    model: Any, tensors: Mapping[str, Tensor], conversions: list[Any]
) -> dict[str, dict[str, str]]:
    """For each layer whose weights are FP8, the checkpoint's keys by their names in that layer."""
    owned: dict[str, dict[str, str]] = defaultdict(dict)
    for key, owner, field in _locate(model, tensors, conversions):
        owned[owner][field] = key
    converters = [c for c in conversions if isinstance(c, WeightConverter)]
    layers = {}
    for name, keys in owned.items():
        in_fp8 = [field for field, key in keys.items() if tensors[key].dtype in _FP8.values()]
        module = model.get_submodule(name)
        # Layers past a list's end, such as one that predicts further tokens, are not in this model.
        if not in_fp8 or (isinstance(module, nn.ModuleList) and in_fp8[0][0].isdigit()):
            continue
        key = keys[in_fp8[0]]
        is_rearranged = (
            isinstance(module, nn.Linear)
            and rename_source_key(f"{name}.weight", [], converters)[1] is not None
        )
        if is_rearranged or not has_fp8_form(module):
            if not name and key.partition(".")[0] == "mtp":
                continue
            raise ValueError(
                f"tilesieve cannot load {key}: it is FP8, and this model's "
                f"{type(module).__name__} does not take it as a linear layer or as fused experts"
            )
        layers[name] = keys
    return layers


def from_pretrained(
    name_or_path: str | os.PathLike[str], model_class: Any = AutoModelForCausalLM, **options: Any
) -> Any:
    """A Transformers model that runs an FP8 checkpoint's stored values on tilesieve's kernels.

    The checkpoint is a converted model's, or its method is "fp8", or "compressed-tensors" by
    tensor, channel or block. `options` go to `model_class.from_pretrained`.
    """
    of_the_hub = (
        "cache_dir",
        "local_files_only",
        "revision",
        "subfolder",
        "token",
        "trust_remote_code",
    )
    config = copy.deepcopy(options.pop("config", None)) or AutoConfig.from_pretrained(
        name_or_path, **{name: options[name] for name in of_the_hub if name in options}
    )
    for part in (config, config.get_text_config(decoder=True)):
        if stated := vars(part).pop("quantization_config", None):
            weight_scalings(stated if isinstance(stated, Mapping) else stated.to_dict())
    config.quantization_config = Fp8Config().to_dict()
    model = model_class.from_pretrained(name_or_path, config=config, **options)
    if not any(isinstance(layer, Projection) for layer in model.modules()):
        raise ValueError(
            f"{name_or_path} holds no FP8 weights; load it with Transformers, then call "
            "tilesieve.fp8.convert"
        )
    return model
