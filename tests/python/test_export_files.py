"""An export is served as it was written, or not at all."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import xxhash
from torch import nn

import tugline
from nodes import ending, free_port
from served import ask, assert_close, serve
from tugline import ConfigError
from tugline._base.native import core

X = torch.linspace(-1, 1, 32).view(2, 16)


def export(folder, seed=0):
    """With a file for each layer."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))).requires_grad_(False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tugline._storage.weights.folder._SHARD_BYTES", 17 * 16 * 4)
        tugline.export(model, {"input": X}, folder)
    return model


def weight_files(folder):
    return sorted(folder.glob("*.safetensors"))


def altered(data, chance):
    at = chance.randrange(len(data))
    return chance.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :],
            data[:at] + bytes(byte ^ 0xFF for byte in data[at : at + 32]) + data[at + 32 :],
            data[:at] + bytes(len(data) - at),
            data[:at],
            data + chance.randbytes(8),
        ]
    )


def test_the_program_lists_the_size_and_the_xxh3_of_each_file(tmp_path):
    export(tmp_path)
    model = core.from_export_file((tmp_path / "program.pb").read_bytes())
    contents = [(tmp_path / name).read_bytes() for name in model["weight_files"]]
    assert len(contents) == 4
    assert model["weight_checksums"] == [
        {"bytes": len(data), "xxh3": xxhash.xxh3_64_intdigest(data)} for data in contents
    ]


def test_each_of_fifty_alterations_is_refused_by_the_files_name(tmp_path):
    model, chance = export(tmp_path), random.Random(0)
    for file in [tmp_path / "program.pb", *weight_files(tmp_path)] * 10:
        whole = file.read_bytes()
        file.write_bytes(altered(whole, chance))
        with pytest.raises(ConfigError, match=re.escape(str(file))):
            serve(tmp_path).init()
        file.write_bytes(whole)
    with serve(tmp_path) as served:
        assert_close(ask(served, input=X)["output"], model(X))


def test_no_bit_at_the_ends_of_the_program_file_can_change(tmp_path):
    """Those are the bytes that its checksum does not cover."""
    export(tmp_path)
    whole = (tmp_path / "program.pb").read_bytes()
    damaged = [whole + b"\x78\x01"]
    for at in [*range(40), *range(len(whole) - 16, len(whole))]:
        damaged += [whole[:at] + bytes([whole[at] ^ 1 << i]) + whole[at + 1 :] for i in range(8)]
    for data in damaged:
        with pytest.raises(ConfigError):
            core.from_export_file(data)


@pytest.mark.parametrize(("pp", "mp"), [(2, 1), (1, 2)])
def test_other_ranks_check_their_files_too(tmp_path, pp, mp):
    export(tmp_path)
    last = weight_files(tmp_path)[-1]
    last.write_bytes(last.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ConfigError, match=f"{last.name}: it is damaged"):
        serve(tmp_path, pp, mp).init()


def test_a_name_that_damage_has_hidden_is_blamed_on_its_file(tmp_path):
    export(tmp_path)
    file = weight_files(tmp_path)[2]
    file.write_bytes(file.read_bytes().replace(b'"2.', b'"7.'))
    with pytest.raises(ConfigError, match=f"{file.name}: it is damaged"):
        serve(tmp_path).init()


def answer_with_a_folder_for_each_rank(*folders):
    endpoints = [f"127.0.0.1:{free_port()}" for _ in folders]

    def rank(index):
        options = {"trainer_endpoints": endpoints, "local_rank": index}
        with serve(folders[index], 2, **options) as served:
            return ask(served, input=X)["output"]

    with ThreadPoolExecutor() as pool:
        return [pool.submit(rank, index) for index in range(2)]


def test_each_host_checks_only_what_it_reads_and_must_have_the_same_weights(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    model = export(first)
    export(second)
    for unread in (weight_files(first)[-1], weight_files(second)[0]):
        unread.write_bytes(unread.read_bytes()[:-4] + bytes(4))
    for answer in answer_with_a_folder_for_each_rank(first, second):
        assert_close(answer.result(), model(X))

    export(second, seed=1)
    for answer in answer_with_a_folder_for_each_rank(first, second):
        with pytest.raises(ConfigError, match=f"{second} holds other weights"):
            answer.result()


def is_listening(port):
    return any(each.laddr.port == port for each in psutil.Process().net_connections())


def test_an_export_that_is_replaced_while_it_is_loaded_is_served_whole(tmp_path, processes):
    export(tmp_path)
    port = free_port()
    served = serve(tmp_path, 2, cluster=tugline.Cluster(f"127.0.0.1:{port}"))
    with ThreadPoolExecutor() as pool:
        started = pool.submit(served.init)
        # Rank 0 listens once it has planned, and loads when its node has come.
        while not started.done() and not is_listening(port):
            time.sleep(0.01)
        new = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)).requires_grad_(False)
        tugline.export(new, {"input": X}, tmp_path)
        node = processes.node(f"127.0.0.1:{port}")
        started.result()
    with served:
        assert_close(ask(served, input=X)["output"], new(X))
    assert ending(node) == (0, "")
