"""A Llama under FSDP2 and tensor parallelism, on a 2 x 2 mesh, within 60% of its peak.

    torchrun --standalone --nproc-per-node 4 examples/fsdp_tensor_parallel.py

It uses NCCL if every rank has a GPU, and else gloo. It exits non-zero unless the losses are exactly
those of the same run without autoremat.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import autoremat

STEPS, TENSOR_PARALLEL = 4, 2
CONFIG = LlamaConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=192,
    num_hidden_layers=4,
    num_attention_heads=4,
    use_cache=False,
)
COLUMNS = (*(f"self_attn.{name}_proj" for name in "qkv"), "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def build(mesh):
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG).to(mesh.device_type)
    styles = dict.fromkeys(COLUMNS, ColwiseParallel()) | dict.fromkeys(ROWS, RowwiseParallel())
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tp"], styles)
        fully_shard(layer, mesh=mesh["dp"], mp_policy=precision)
    return fully_shard(model, mesh=mesh["dp"], mp_policy=precision)


def train(model, mesh):
    # The parameters are on two different meshes, which one fused update cannot take.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    ids = torch.randint(CONFIG.vocab_size, (4, 128), generator=data).to(mesh.device_type)
    losses = []
    for _ in range(STEPS):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.use_deterministic_algorithms(True, warn_only=True)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    shape = dist.get_world_size() // TENSOR_PARALLEL, TENSOR_PARALLEL
    mesh = init_device_mesh("cuda" if has_gpus else "cpu", shape, mesh_dim_names=("dp", "tp"))

    model = autoremat.optimize(build(mesh), "60%", exact=True, time_limit=2)
    losses, plain = train(model, mesh), train(build(mesh), mesh)
    if dist.get_rank() == 0:
        print(autoremat.report(model))
        print(f"\nlosses:      {losses}\nwithout it:  {plain}")
    dist.destroy_process_group()
    if losses != plain:
        raise SystemExit("The losses differ.")


if __name__ == "__main__":
    main()
