"""Protobuf messages from a schema written in place, so that nothing needs compiling."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet


def message_classes(schema: Mapping[str, str]) -> dict[str, Any]:
    """A class for each message. Its fields are "name number type", joined by commas, and a star marks a list.

    They have a pool of their own, so that they cannot clash with another copy of the protocol in this process.
    """
    file = descriptor_pb2.FileDescriptorProto(name="unity.proto", package="unity", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind in map(str.split, fields.split(", ")):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in schema:
                field.type, field.type_name = field.TYPE_MESSAGE, f".unity.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"unity.{name}")) for name in schema}


class Message(bytes):
    """A message as a file holds it. Which type it has can depend on which fields it has."""

    def parse(self, kind: Any) -> Any:
        try:
            return kind.FromString(self)
        except DecodeError:
            raise ValueError("its bytes are not a protobuf message") from None

    def field_numbers(self) -> list[int]:
        fields = UnknownFieldSet(self.parse(Empty))
        return [fields[index].field_number for index in range(len(fields))]
