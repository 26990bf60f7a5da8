"""A Hugging Face folder or hub id as a source of weights."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from zoo.config import DType, ModelConfig
from zoo.data.tokenizer import Tokenizer, load_tokenizer
from zoo.errors import ZooError
from zoo.hub.family import Json
from zoo.hub.shards import check_memory
from zoo.hub.tensors import Tensors, check_quantization
from zoo.hub.translate import family_of, read_config, warn_of_unused_keys
from zoo.hub.weights import abstract_model, match_tensors, read_model
from zoo.model import Transformer

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]


class HubCheckpoint:
    """A pretrained model. Opening one reads, or downloads, only its small files."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self._source, self._folder = source, Path(source).expanduser()
        self._remote = not self._folder.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) is not None
        with self._naming(source):
            if self._remote:
                small = ["config.json", "generation_config.json", INDEX, *_TOKENIZER]
                self._folder = _download(source, small, revision)
            elif revision is not None:
                raise ZooError("only a run folder or a hub id has revisions: set init_revision to null")
            self.revision: str | None = self._folder.name if self._remote else None
            if not (self._folder / "config.json").is_file():
                raise ZooError(
                    "found no config.json: give a run folder, a Hugging Face folder or a hub id (OWNER/NAME)"
                )
            self._json = self._read_json("config.json")
            ids = {key: self._json[key] for key in TOKEN_IDS if self._json.get(key) is not None}
            stated = self._read_json("generation_config.json")
        self.generation: Json = ids | {key: value for key, value in stated.items() if value is not None}
        """generation_config.json, with the token ids that it lacks taken from config.json."""
        with self._naming(f"{source}/config.json"):
            self._family = family_of(self._json)
            self.config: ModelConfig = read_config(self._family, self._json)
            check_quantization(self._json.get("quantization_config"))
        warn_of_unused_keys(self._family, self._json)

    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(str(self._folder)) if (self._folder / "tokenizer.json").is_file() else None

    def load(self, config: ModelConfig, dtype: str) -> Transformer:
        """The weights in `dtype`, sharded over the current mesh. `config` is ours, with other run-time settings."""
        if dtype not in list(DType):
            raise ZooError(f"dtype is {dtype!r}: choose from {', '.join(DType)}")
        like = abstract_model(config, str(dtype))
        with self._naming(self._source):
            check_memory(like)
            # These two families ship one multi-token prediction layer, even where config.json does not say so.
            usual = int(self._family.model_type in ("deepseek_v3", "glm4_moe"))
            spare_layers = self._json.get("num_nextn_predict_layers", self._json.get("num_mtp_layers", usual)) or 0
            return read_model(like, self._tensors, match_tensors(self._family, like, self._tensors, spare_layers))

    def exact_dtype(self) -> str:
        """The narrowest `dtype` in which `load` rounds nothing. This downloads the weights."""
        with self._naming(self._source):
            names = [name for name in self._tensors.shapes if not name.endswith("e_score_correction_bias")]
        return "bfloat16" if all(map(self._tensors.fits_bfloat16, names)) else "float32"

    @functools.cached_property
    def _tensors(self) -> Tensors:
        index = {} if (self._folder / WEIGHTS).is_file() else self._read_json(INDEX).get("weight_map", {})
        if not isinstance(index, dict) or any(Path(str(name)).name != name for name in index.values()):
            raise ZooError(f"{INDEX} must map each tensor to a file beside it: download the checkpoint again")
        files = sorted(set(index.values())) or [WEIGHTS]
        if self._remote and not all((self._folder / name).is_file() for name in files):
            _download(self._source, files, self.revision)
        absent = [name for name in files if not (self._folder / name).is_file()]
        if absent and self._remote:  # out of reach of the hub, its client gives whatever is cached
            raise ZooError(
                f"this is not cached in full ({absent[0]} is missing), or has only pickled weights, which are never "
                "read: check the network and unset HF_HUB_OFFLINE, or use a copy in safetensors"
            )
        if absent and index:
            raise ZooError(f"{absent[0]} is missing: download the checkpoint again")
        if absent:
            raise ZooError(
                f"found no {WEIGHTS}, and pickled weights (.bin, .pt) are never read because they can run code: "
                "convert them to safetensors"
            )
        return Tensors([self._folder / name for name in files], self._json.get("quantization_config"))

    def _read_json(self, name: str) -> Json:
        file = self._folder / name
        try:
            content = json.loads(file.read_bytes()) if file.is_file() else {}
        except ValueError as error:
            raise ZooError(f"{name} is not valid JSON ({error}): repair it, or download it again") from error
        if not isinstance(content, dict):
            raise ZooError(f"{name} is not a JSON object: repair it, or download it again")
        return content

    @staticmethod
    @contextlib.contextmanager
    def _naming(place: str) -> Iterator[None]:
        try:
            yield
        except ZooError as error:
            raise ZooError(f"{place}: {error}") from error


def _download(repo: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import

    try:
        return Path(snapshot_download(repo, allow_patterns=files, revision=revision))
    except errors.GatedRepoError as error:
        raise ZooError("the model is gated: accept its terms on its hub page, then run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise ZooError("no such folder or hub model: check the name or, if it is private, `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise ZooError(f"it has no revision {revision}: set init_revision to a branch, tag or commit") from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise ZooError(
            "this is no folder, is not cached in full, and the hub is out of reach: "
            "check the name and the network, and unset HF_HUB_OFFLINE"
        ) from error
    except Exception as error:  # the hub's client and its transport share no base class
        cause = " ".join(str(error).split())[:200]
        raise ZooError(f"the download failed ({cause}): check the network and the free disk space") from error
