"""Model files: fitted steps in one safetensors file with JSON metadata, without pickle."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fx.core.parameters import is_code_reference, serialize_parameters
from fx.core.state import FittedModule, pack_state
from fx.exceptions import FxError
from fx.runtime.files import PathLike, strip_directory, write_bytes

FORMAT_VERSION = 3


def save_steps(steps: Sequence[FittedModule], path: PathLike) -> None:
    """Write fitted extractors. Step `i`'s tensors are named `i.<state dict key>`."""
    tensors, step_specs = {}, []
    for index, step in enumerate(steps):
        if type(step).__module__.partition(".")[0] != "fx":
            raise FxError(
                f"a model file holds only fx's own extractors, not {type(step).__name__}: save "
                "that by its state_dict, or with pickle"
            )
        step.ensure_ready()
        parameters = serialize_parameters(step.get_params(deep=False))
        for name in ("weights", "log_dir", "texts"):  # These may be local paths.
            if isinstance(parameters.get(name), str):
                parameters[name] = strip_directory(parameters[name])
        step_specs.append({"class": type(step).__name__, "parameters": parameters})
        for name, tensor in step.state_dict().items():
            # A copy, because safetensors refuses tensors that share memory.
            tensors[f"{index}.{name}"] = tensor.new_empty(tensor.shape, device="cpu").copy_(tensor)
    description = json.dumps({"format": FORMAT_VERSION, "steps": step_specs})
    metadata = {"fx": description, "sha256": compute_checksum(description, tensors)}
    # Not `save_file`, whose file only its owner can read.
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def read_step_classes(path: Path) -> list[str]:
    """Return the class name of each step in a model file, or [] if `path` is not one."""
    try:
        return [step["class"] for step in json.loads(_read_metadata(path)["fx"])["steps"]]
    except (KeyError, TypeError, ValueError):
        return []


def read_latent_dimension(path: Path) -> int | None:
    """Return the latent dimension if the model file's last step is an autoencoder, else None."""
    if not (step_count := len(read_step_classes(path))):
        return None
    state = safetensors.torch.load(path.read_bytes()).get(f"{step_count - 1}._extra_state")
    attributes = {} if state is None else json.loads(state.numpy().tobytes())
    return attributes.get("recipe", {}).get("n_components")


def _read_metadata(path: PathLike) -> dict[str, str]:
    """Parse the header (a length, then JSON). safetensors' own reader rejects non-UTF-8 paths."""
    with Path(path).open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(min(header_size, 100_000_000)))["__metadata__"]


def load_steps(path: PathLike, find_class: Callable[[str], type], **modules: object) -> list[Any]:
    """Load the steps of a model file on the CPU. `modules` maps parameters to custom modules."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no model file {path}")
    try:
        metadata = _read_metadata(path)
        description = json.loads(metadata["fx"])
        version = description["format"]
        tensors = safetensors.torch.load(Path(path).read_bytes())
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FxError(f"{path} is not an fx model file, or is truncated ({error})") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise FxError(f"{path} has format {version}, newer than {FORMAT_VERSION}: upgrade fx")
    if metadata.get("sha256") != compute_checksum(metadata["fx"], tensors):
        raise FxError(f"{path} is damaged: its content does not match its checksum")
    steps, unused_names = [], set(modules)
    for index, spec in enumerate(description["steps"]):
        parameters = spec["parameters"]
        class_names = {name: v["code"] for name, v in parameters.items() if is_code_reference(v)}
        # A loss is needed only for training, and `fit` checks for it. A text embedder is stored.
        if code_keys := [n for n in class_names if n not in modules and n not in ("loss", "texts")]:
            usage = ", ".join(f"{name}={class_names[name]}(...)" for name in code_keys)
            raise FxError(
                f"{path} has the weights of your own modules, but a model file holds no code. "
                f"Open it with fx.load(path, {usage})"
                + (", or give a command --encoder and --decoder" if "encoder" in code_keys else "")
            )
        unused_names -= class_names.keys()
        parameters |= {name: modules[name] for name in class_names.keys() & modules.keys()}
        step = find_class(spec["class"])(**parameters)
        prefix = f"{index}."
        state = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        if version == 1:  # It had the attributes in the header, which is limited to 100 MB.
            state["_extra_state"] = pack_state(spec["facts"])
        step.load_state_dict(state)
        steps.append(step)
    if unused_names:
        raise FxError(f"{path} takes no {min(unused_names)} of your own")
    return steps


def compute_checksum(description: str, tensors: dict[str, Tensor]) -> str:
    """Return the SHA-256 hex digest of `description` and of `tensors`, which must be on the CPU."""
    hasher = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            hasher.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
