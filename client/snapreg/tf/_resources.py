"""Reports a job's variables, tables and memory."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue
from tensorflow.core.framework.tensor_pb2 import TensorProto

from snapreg._client import Client
from snapreg._default import client_or_default
from snapreg.errors import Error
from snapreg.v1.tensorflow_pb2 import ResourceHandleProto, SnapShot

log = logging.getLogger("snapreg")

_SAMPLE_SECONDS = 1.0
_REPORT_SECONDS = 10.0
_LAST_REPORT_SECONDS = 0.75  # how long `fit` waits for it; after that it goes on in the background


def resource_handles(*owners: Any) -> list[ResourceHandleProto]:
    """The handles of variables and lookup tables, also those inside models, layers and modules."""
    found = (_parse(handle) for owner in owners for handle in _handles(owner))
    return list({(h.device, h.container, h.name): h for h in found}.values())


def put_handles(*owners: Any, registry: Client | None = None) -> None:
    """Records `resource_handles(*owners)` as resources of this process."""
    client_or_default(registry).put_handles(resource_handles(*owners))


def _handles(owner: Any) -> Iterator[Any]:
    if isinstance(owner, tf.distribute.DistributedValues):
        for replica in owner.values:
            yield from _handles(replica)
    elif isinstance(owner, tf.Variable):
        yield owner.handle
    elif isinstance(owner, tf.saved_model.experimental.TrackableResource):
        yield owner.resource_handle
    elif isinstance(owner, list | tuple):
        for item in owner:
            yield from _handles(item)
    elif isinstance(getattr(owner, "value", None), tf.Variable):  # a Keras 3 variable
        yield from _handles(owner.value)
    elif hasattr(owner, "variables"):
        yield from _handles(list(owner.variables))
        for table in tf.train.TrackableView(owner).descendants():
            if isinstance(table, tf.saved_model.experimental.TrackableResource):
                yield table.resource_handle
    else:
        raise TypeError(f"{type(owner).__name__} is not a variable, a table, a layer or a module")


def _parse(handle: Any) -> ResourceHandleProto:
    tensor = TensorProto.FromString(tf.io.serialize_tensor(handle).numpy())
    # The content is a length and then the message: a bytes field that lacks only its tag.
    return ResourceHandleProto.FromString(
        BytesValue.FromString(b"\n" + tensor.tensor_content).value
    )


class Reporter(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that records the model's handles and the job's memory at each step.

    It reports from a thread and logs its failures, so the registry never slows or stops training.
    """

    def __init__(self, registry: Client | None = None) -> None:
        super().__init__()
        self._registry = client_or_default(registry)
        self._senders: list[threading.Thread] = []
        self._on_gpu = bool(tf.config.list_logical_devices("GPU"))
        self._samples: list[SnapShot] = []
        self._steps = 0
        self._sampled_at = self._reported_at = 0.0
        self._has_handles = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_handles = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps += 1
        if not self._has_handles:  # a model may have no variables before its first batch
            self._has_handles = True
            self._send(self._registry.put_handles, resource_handles(self.model))
        now = time.monotonic()
        if now - self._sampled_at >= _SAMPLE_SECONDS:
            self._sampled_at = now
            self._sample()
            if now - self._reported_at >= _REPORT_SECONDS and not self._sending():
                self._reported_at = now
                self._report()

    def on_train_end(self, logs: Any = None) -> None:
        self._sample()
        self._report()
        deadline = time.monotonic() + _LAST_REPORT_SECONDS
        for sender in self._senders:
            sender.join(max(0, deadline - time.monotonic()))

    def _sample(self) -> None:
        if self._on_gpu:
            size = tf.config.experimental.get_memory_info("GPU:0")["current"]
        else:
            size = psutil.Process().memory_info().rss
        self._samples.append(SnapShot(action_count=self._steps, size=size))

    def _report(self) -> None:
        samples, self._samples = self._samples, []
        self._send(self._registry.report_memory, samples)

    def _send(self, call: Callable[[Any], None], messages: list[Any]) -> None:
        def send() -> None:
            try:
                call(messages)
            except Error as error:
                log.warning("could not report to the registry: %s", error)

        # A daemon, so that a registry which is down does not hold up the job's exit either.
        sender = threading.Thread(target=send, name="snapreg-reporter", daemon=True)
        sender.start()
        self._senders = [*self._sending(), sender]

    def _sending(self) -> list[threading.Thread]:
        return [sender for sender in self._senders if sender.is_alive()]
