"""Types whose pickled state is not what decides their behaviour.

They are listed by name, so that snapreg imports none of their libraries.
"""

import dataclasses
import io
import sys
from collections.abc import Callable
from typing import Any

from snapreg._keys import loaders
from snapreg._keys.digests import digest_bytes
from snapreg._keys.sources import Content

# These report or coordinate, and do not decide data. Subclasses go with them.
_IRRELEVANT = {
    *("logging.Logger", "logging.LoggerAdapter", "logging.Handler", "loguru._logger.Logger"),
    *("tqdm.std.tqdm", "rich.console.Console", "rich.progress.Progress"),
    *("_thread.lock", "_thread.RLock", "threading.Condition", "threading.Semaphore"),
    *("threading.Event", "threading.Barrier", "asyncio.locks.Lock", "asyncio.locks.Semaphore"),
    *("multiprocessing.synchronize.SemLock", "filelock._api.BaseFileLock"),
    *("concurrent.futures.thread.ThreadPoolExecutor", "snapreg._client.Client"),
    "snapreg.aio.Client",
    "tensorflow.python.autograph.core.function_wrappers.FunctionScope",
}
# What a Hugging Face tokenizer notes while it is used, or about where it was loaded from.
_TOKENIZER_NOTES = {
    *("deprecation_warnings", "cache", "verbose", "tokens_trie", "name_or_path"),
    *("init_kwargs", "init_inputs", "vocab_file", "merges_file", "_tokenizer"),
}


def type_name(kind: type) -> str:
    # multiprocessing renames the main module in the processes that it spawns.
    return f"{str(kind.__module__).replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def is_irrelevant(value: Any) -> bool:
    if value is sys.stdout or value is sys.stderr:
        return True
    if issubclass(type(value), io.IOBase):  # a log file
        mode = getattr(value, "mode", None)
        return isinstance(mode, str) and not {"r", "+"} & set(mode)
    names = set(map(type_name, type(value).__mro__))
    if "tqdm.std.tqdm" in names and getattr(value, "iterable", None) is not None:
        return False
    return not _IRRELEVANT.isdisjoint(names)


def state_reader(kind: type) -> Callable[[Any], object] | None:
    """A function that gives what counts of such a value, if its type is known."""
    if reader := _EXACTLY.get(type_name(kind)):
        return reader
    return next(filter(None, (_WITH_SUBCLASSES.get(type_name(b)) for b in kind.__mro__)), None)


def _array(array: Any) -> object:
    import numpy as np

    layout = str(array.dtype), array.shape
    if array.dtype.hasobject or array.dtype.kind == "U":  # texts may name files
        return layout, array.ravel().tolist()
    # In slices, so that an array with gaps is never copied whole.
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step = max(1, 2**24 // max(1, array.itemsize))
    slices = (np.asarray(flat[start : start + step]) for start in range(0, array.size, step))
    return layout, [digest_bytes(part.view(np.uint8)) for part in slices]


def _tensor(tensor: Any) -> object:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor.__reduce_ex__(4)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    data = flat.view(torch.uint8).numpy() if flat.numel() else None
    return str(tensor.dtype), tuple(tensor.shape), data, vars(tensor)


def _raw_tokenizer(tokenizer: Any) -> object:
    return tokenizer.to_str().encode(), getattr(tokenizer, "encode_special_tokens", None)


def _tokenizer(tokenizer: Any) -> object:
    state = {name: v for name, v in sorted(vars(tokenizer).items()) if name not in _TOKENIZER_NOTES}
    if (backend := vars(tokenizer).get("_tokenizer")) is not None:
        if type_name(type(backend)) != "tokenizers.Tokenizer":
            return state, backend
        # Truncation and padding come first. Each call sets them anew from its arguments.
        text = backend.to_str()
        state |= {"_vocab": None, "_merges": None}  # what the backend was made from
        return state, text[text.index('"added_tokens":') :].encode()
    return state


def _dataset(dataset: Any) -> object:
    """Without its fingerprint, which may be random and does not see every edit."""
    return dataset.features.to_dict(), dataset.format, dataset.data, dataset._indices


def _settings(settings: Any) -> object:
    return sys.modules["omegaconf"].OmegaConf.to_container(settings, resolve=True)


def _vectorizer(vectorizer: Any) -> object:
    """Without the address of its stop words, which it notes when it is used."""
    return {name: v for name, v in sorted(vars(vectorizer).items()) if name != "_stop_words_id"}


def _field(field: dataclasses.Field[Any]) -> object:
    given = (field.default, field.default_factory)
    defaults = [[each] * (each is not dataclasses.MISSING) for each in given]
    return field.init, field.compare, field.metadata, defaults


def _memoized(function: Any) -> object:
    loaders.note(function)
    return function.__wrapped__


def _unseen(value: object) -> object:
    raise TypeError("its saved form leaves out part of its state")


_EXACTLY: dict[str, Callable[[Any], object]] = {
    "numpy.ndarray": _array,
    "numpy.memmap": _array,
    "builtins.mappingproxy": dict,
    "builtins.dict_keys": list,
    "builtins.dict_values": list,
    "builtins.dict_items": list,
    "builtins.memoryview": lambda view: (view.format, view.shape, view.tobytes()),
    "pickle.PickleBuffer": lambda buffer: digest_bytes(buffer.raw()),
    "weakref.ReferenceType": lambda reference: reference(),
    "_struct.Struct": lambda layout: layout.format,
    "_json.Scanner": lambda scanner: None,  # its decoder holds all its settings
    "_contextvars.ContextVar": lambda variable: variable.get(None),
    "typing.TypeVar": repr,
    "typing.ParamSpec": repr,
    "typing.TypeVarTuple": repr,
    "annotationlib.ForwardRef": lambda name: (name.__forward_arg__, name.__extra_names__),
    "typing.NewType": lambda kind: kind.__supertype__,
    "typing.TypeAliasType": lambda alias: alias.__value__,
    "absl.flags._flagvalues.FlagHolder": lambda flag: flag.value,
    "dataclasses.Field": _field,
    "functools.cached_property": lambda attribute: attribute.func,
    "functools._lru_cache_wrapper": _memoized,
    "tokenizers.Tokenizer": _raw_tokenizer,
    "datasets.arrow_dataset.Dataset": _dataset,
    "datasets.table.InMemoryTable": lambda table: table.table,
    "datasets.table.MemoryMappedTable": lambda table: (Content(table.path), table.replays),
}
_WITH_SUBCLASSES: dict[str, Callable[[Any], object]] = {
    "builtins.property": lambda attribute: (attribute.fget, attribute.fset, attribute.fdel),
    "builtins.staticmethod": lambda method: method.__func__,
    "builtins.classmethod": lambda method: method.__func__,
    "sklearn.feature_extraction.text._VectorizerMixin": _vectorizer,
    "torch.Tensor": _tensor,
    "tqdm.std.tqdm": lambda bar: bar.iterable,
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": _tokenizer,
    "omegaconf.basecontainer.BaseContainer": _settings,
    "keras.src.layers.layer.Layer": _unseen,
    "tensorflow.python.eager.polymorphic_function.polymorphic_function.Function": (
        lambda function: function.python_function
    ),
}
