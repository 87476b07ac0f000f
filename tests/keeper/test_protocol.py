"""What crosses a keeper's socket must stay readable by a keeper or a client of another release."""

import dataclasses

from sandlot import CommandFailed, RateLimited, Secret, Unsupported
from sandlot.keeper.rpc import codec

# A field may be added, with a default. To rename or remove one, raise `protocol.VERSION`.
FIELDS = {
    "AccessRequest": "rules presets secrets asked",
    "BoxSecret": "secret placeholder masked rejected_until",
    "Command": "command cwd env stdin pty helper",
    "Egress": "routes credentials",
    "Exit": "status stopped_for short_of_memory output_cut",
    "ForkSource": "provider spec access shared",
    "HostRule": "host ports plain proxy public_only",
    "Info": "provider isolation network capabilities limits waived secrets native_id",
    "Limit": "value enforcement how",
    "Recipe": "packages command access key",
    "ResolvedAccess": "rules secrets env files certificates presets provider_routes",
    "Result": """exit_code reason stdout stderr output stdout_bytes stderr_bytes truncated duration
        explanation refusals""",
    "Spec": """env mounts limits approximate_limits options snapshot name labels keep ttl
        idle_timeout audit image min_isolation egress""",
}


def test_no_field_has_been_renamed_or_removed():
    for tag, names in FIELDS.items():
        assert set(names.split()) <= {field.name for field in dataclasses.fields(codec._RECORDS[tag])}, tag


def test_hello_and_its_refusal_are_as_in_version_1():
    assert codec.encode([1, "hello", 2, "box"]) == (b'[[1,"hello",2,"box"],[]]', [])
    refusal = b'[[1,true,{"error":["Unsupported","No."]}],[]]'
    assert codec.encode([1, True, Unsupported("No.")]) == (refusal, [])
    error = codec.decode(refusal, b"")[2]
    assert (type(error), str(error)) == (Unsupported, "No.")


def test_errors_cross_by_their_public_names():
    for error in (RateLimited("Wait."), CommandFailed("It failed.", None)):
        head, _ = codec.encode(error)
        assert f'["sandlot","{type(error).__name__}"]'.encode() in head
        assert b"sandlot." not in head


def test_a_secret_crosses_whole():
    secret = Secret("KEY", "a-value", ["a.test:8443"], paths=["/v1/*"], methods=["GET"], exclusive=True)
    head, blobs = codec.encode(secret)
    arrived = codec.decode(head, b"".join(blobs))
    assert all(getattr(arrived, slot) == getattr(secret, slot) for slot in Secret.__slots__)
