"""Fuzz the decoders: `python -m tests.fuzz.fuzz_protocol -max_total_time=60`, with atheris installed.

The first byte selects the dialect and the direction, and the second the chunk size.
"""

import sys

import atheris

with atheris.instrument_imports(include=["protocol"]):
    import protocol

DIALECTS = [protocol.TORQUE_2_5, protocol.TORQUE_6_1, protocol.OPENPBS]


def decode_chunks(dialect, as_server, chunks):
    """Decode `chunks`. Each listing is compared with the previous one, so that object reuse is fuzzed too."""
    decoder = protocol.RequestDecoder(dialect) if as_server else protocol.ReplyDecoder(dialect)
    read_message = decoder.next_request if as_server else decoder.next_reply
    messages = []
    try:
        for chunk in chunks:
            decoder.feed(chunk)
            while (message := read_message()) is not None:
                messages.append(repr(message))
                if len(chunks) > 1 and isinstance(message, protocol.replies.StatusReply):
                    decoder.compare_with(message.objects, protocol.Volatile({"status": (), "Walltime.Remaining": ()}))
    except protocol.ProtocolError as error:
        assert 0 <= error.offset <= sum(map(len, chunks))
    return messages


def fuzz_input(data):
    if len(data) < 3:
        return
    dialect, as_server, size, data = DIALECTS[data[0] % 3], data[0] & 4, data[1] + 1, data[2:]
    if dialect.framed:
        data = b"".join(map(protocol.encode_frame, data.split(b"\0")))
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    assert decode_chunks(dialect, as_server, [data]) == decode_chunks(dialect, as_server, chunks)


if __name__ == "__main__":
    atheris.Setup(sys.argv, fuzz_input)
    atheris.Fuzz()
