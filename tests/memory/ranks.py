"""What each of two ranks does for test_ranks.py. One process group serves every case, as starting is slow."""

import copy
import gc
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import anybatch as ab
from anybatch.torch import accumulate, exact, fit_budget
from tests.memory.models import Tagger, assert_same, collate, full_batch, gradients, sentences, token_loss

SAMPLES = sentences([3, 9, 1, 4, 4, 12, 2, 7, 5, 6])
CPU = torch.device("cpu")
UNEVEN = [[SAMPLES[:1]], [SAMPLES[1:3], SAMPLES[3:9], SAMPLES[9:]]]


def train(rank, shares=UNEVEN, *, most=None, where="backward", sparse=False, set_to_none=True, **options):
    """Three steps, since DDP rebuilds its buckets in the second. Returns the number of syncs."""
    model, syncs = Tagger(sparse), []
    if most is not None and rank == 1:
        model.neck.most, model.neck.where = most, where
    wrapper = DistributedDataParallel(model, **options)
    if not sparse:
        wrapper.register_comm_hook(None, lambda _, bucket: syncs.append(1) or allreduce_hook(None, bucket))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        expected = full_batch(model, SAMPLES)
        optimizer.zero_grad(set_to_none)
        loss = accumulate(wrapper, map(collate, shares[rank]), token_loss(wrapper))
        assert_same((loss, gradients(model)), expected)
        optimizer.step()
    assert (model.neck.failures > 0) == (most is not None and rank == 1)
    return len(syncs)


def uneven_batches_give_the_full_gradient_in_one_sync_a_step(rank):
    assert train(rank) == 3


def a_rank_may_have_no_batch(rank):
    assert train(rank, [[], [SAMPLES]]) == 3


def one_rank_runs_out_going_forward(rank):
    assert train(rank, most=2, where="forward") == 3


def one_rank_runs_out_in_the_middle_of_backward(rank):
    assert train(rank, most=2) == 3


def bucket_views_and_zeroed_gradients(rank):
    for set_to_none in True, False:
        assert train(rank, most=2, gradient_as_bucket_view=True, set_to_none=set_to_none) == 3


def finding_unused_parameters(rank):
    assert train(rank, most=2, find_unused_parameters=True) == 3


def sparse_gradients(rank):
    train(rank, most=2, sparse=True)
    train(rank, [[], [SAMPLES]], sparse=True)


def a_scaler_steps_alike_on_a_rank_without_batches(rank):
    model, scaler = Tagger(), torch.amp.GradScaler("cpu")
    wrapper, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.5)
    expected = full_batch(model, SAMPLES)
    loss = accumulate(wrapper, [collate(SAMPLES)] * rank, token_loss(wrapper), scaler=scaler)
    scaler.step(optimizer)
    assert_same((loss, gradients(model)), expected)


def a_failure_on_one_rank_raises_on_both_and_training_can_go_on(rank):
    model = Tagger()
    wrapper, batches = DistributedDataParallel(model), [collate(share) for share in UNEVEN[rank]]
    model.neck.most = 0 if rank else 99
    with pytest.raises(RuntimeError, match="single sample" if rank else "rank 1 failed.*single sample"):
        accumulate(wrapper, batches, token_loss(wrapper))
    model.neck.most = 99
    with pytest.raises((KeyError, RuntimeError), match="ids"):
        accumulate(wrapper, batches if rank else [{}], token_loss(wrapper))
    assert set(gradients(model).values()) == {None}
    loss = accumulate(wrapper, batches, token_loss(wrapper))
    assert_same((loss, gradients(model)), full_batch(model, SAMPLES))


def plain_steps_and_evaluation_can_come_between(rank):
    model = Tagger()
    model.unused.requires_grad_(False)
    wrapper = DistributedDataParallel(model)
    for _ in range(2):
        token_loss(wrapper)(collate(SAMPLES))[0].backward()
        with torch.no_grad():
            wrapper(collate(SAMPLES)["ids"])
        model.zero_grad()
        loss = accumulate(wrapper, map(collate, UNEVEN[rank]), token_loss(wrapper))
        assert_same((loss, gradients(model)), full_batch(model, SAMPLES))


def what_communicates_by_itself_is_refused(rank):
    with pytest.raises(ValueError, match="static_graph=True"):
        accumulate(DistributedDataParallel(Tagger(), static_graph=True), [], None)
    with pytest.raises(ValueError, match="static_graph=True"):
        accumulate(exact(DistributedDataParallel(Tagger(), static_graph=True)), [], None)
    wrapper = DistributedDataParallel(Tagger())
    wrapper.module.norm = nn.SyncBatchNorm(2, affine=False)
    with pytest.raises(ValueError, match=r"SyncBatchNorm: 'module.norm'.*\.eval\(\)"):
        accumulate(wrapper, [], None)
    wrapper.module.norm.eval()
    accumulate(wrapper, [], None)


def all_ranks_get_the_smallest_budget_or_all_raise(rank):
    model, lengths = Tagger(), list(range(1, 120))
    dataset, before = sentences(lengths), copy.deepcopy(model.state_dict())
    wrapper, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())

    def fit(model, limit):
        def step(batch):
            accumulate(model, [batch], token_loss(model))
            optimizer.step()
            optimizer.zero_grad()

        return fit_budget(step, dataset, lengths, model=model, collate_fn=collate, max_bytes=limit)

    budgets = [None, None]
    distributed.all_gather_object(budgets, fit(wrapper, [400_000, 200_000][rank]))
    assert budgets[0] == budgets[1] == pytest.approx(fit(model, 200_000), rel=0.05)
    with pytest.raises(RuntimeError, match="No budget fits"):
        fit(wrapper, [400_000, 10_000][rank])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    loss = accumulate(wrapper, map(collate, UNEVEN[rank]), token_loss(wrapper))
    assert_same((loss, gradients(model)), full_batch(model, SAMPLES))


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPINGS = {
    "DDP(exact)": lambda model: DistributedDataParallel(exact(model)),
    "exact(DDP)": lambda model: exact(DistributedDataParallel(model)),
    "compile(exact(DDP))": lambda model: compiled(exact(DistributedDataParallel(model))),
    "exact(compile(DDP))": lambda model: exact(compiled(DistributedDataParallel(model))),
}
WAVES = [torch.linspace(0, length, length)[None] for length in range(5, 15)]


def pooling():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(1, 2, 3, padding=1), nn.AdaptiveAvgPool1d(1))


def padded(waves):
    return ab.collate(waves), [tuple(wave.shape) for wave in waves]


def wave_loss(model):
    return lambda batch: (model(*batch).square().sum(), len(batch[0]))


def one_wave_at_a_time():
    model = pooling()
    loss = sum(model(wave[None]).square().sum() for wave in WAVES) / len(WAVES)
    loss.backward()
    return loss.detach(), gradients(model)


def ddp_is_found_under_exact_and_compile(rank):
    shares = [[WAVES[:2]], [WAVES[2:6], WAVES[6:]]][rank]
    for name, wrap in WRAPPINGS.items():
        model = pooling()
        wrapped = wrap(model)
        loss = accumulate(wrapped, map(padded, shares), wave_loss(wrapped))
        torch.testing.assert_close((loss, gradients(model)), one_wave_at_a_time(), msg=name)


def a_plain_step_under_exact_of_compiled_ddp_is_averaged(rank):
    model = pooling()
    wrapped = WRAPPINGS["exact(compile(DDP))"](model)
    loss, count = wave_loss(wrapped)(padded(WAVES[rank::2]))
    (loss / count).backward()
    torch.testing.assert_close(gradients(model), one_wave_at_a_time()[1])


def ranks_agree_on_a_budget_under_exact_of_ddp(rank):
    wrapper = DistributedDataParallel(pooling()).eval()
    wrapped, dataset = exact(wrapper), WAVES * 30

    def step(batch):
        wrapped.train()
        wave_loss(wrapped)(batch)[0].backward()

    sizes, limit = [wave.shape[1] for wave in dataset], [50_000, 20_000][rank]
    budget = fit_budget(
        step, dataset, sizes, model=wrapped, collate_fn=padded, max_bytes=limit, epochs=1, max_trials=4 + rank
    )
    budgets = [None, None]
    distributed.all_gather_object(budgets, budget)
    assert budgets[0] == budgets[1]
    assert budget.peak <= 20_000
    assert not wrapper.training


def leaves_outside_the_wrapper_get_what_plain_ddp_gives_them(rank):
    def run(step):
        model, temperature = Tagger(), torch.tensor(2.0, requires_grad=True)
        model.unused.requires_grad_(False)
        wrapper = DistributedDataParallel(model)
        step(wrapper, token_loss(lambda ids: wrapper(ids) / temperature))
        return gradients(model), temperature.grad

    def plain(wrapper, loss_fn):
        total = sum(len(sample["ids"]) for sample in SAMPLES)
        summed, _ = loss_fn(collate([sample for share in UNEVEN[rank] for sample in share]))
        (summed * distributed.get_world_size() / total).backward()

    def accumulated(wrapper, loss_fn):
        wrapper.module.neck.most = 2
        accumulate(wrapper, map(collate, UNEVEN[rank]), loss_fn)

    found = run(accumulated)
    assert_same(found, run(plain))
    temperature, model = torch.tensor(2.0, requires_grad=True), Tagger()
    summed, count = token_loss(lambda ids: model(ids) / temperature)(collate(SAMPLES))
    (summed / count).backward()
    distributed.all_reduce(found[1])
    assert_same(found[1] / 2, temperature.grad)


def with_device_ids(model, device, **options):
    """DDP as GPU users make it. On the CPU only its constructor refuses `device_ids`; `forward` honours it."""
    if device.type == "cuda":
        return DistributedDataParallel(model.to(device), device_ids=[device.index], **options)
    wrapper = DistributedDataParallel(model, **options)
    wrapper.device_ids = [0]
    return wrapper


def device_ids_are_honoured(rank, device=CPU, group=None):
    """The batches stay on the host, for the wrapper to move."""
    model, lengths = Tagger(), list(range(1, 40))
    expected = full_batch(model, SAMPLES)
    wrapper = with_device_ids(model, device, process_group=group)
    loss_fn = token_loss(lambda ids: wrapper(ids).cpu())
    budget = fit_budget(
        lambda batch: accumulate(wrapper, [batch], loss_fn),
        sentences(lengths),
        lengths,
        model=wrapper,
        collate_fn=collate,
        max_bytes=2**30,
        epochs=1,
        max_trials=3,
    )
    assert budget > max(lengths)
    model.neck.most = 2
    for shares in UNEVEN, [[], [SAMPLES]]:
        model.zero_grad()
        loss = accumulate(wrapper, map(collate, shares[rank]), loss_fn)
        torch.testing.assert_close((loss, gradients(model)), expected, check_device=False)

    model = pooling()
    wrapped = exact(with_device_ids(model, device, process_group=group))
    shares = [[WAVES[:2]], [WAVES[2:6], WAVES[6:]]][rank]
    loss = accumulate(wrapped, map(padded, shares), wave_loss(wrapped))
    # A GPU may convolve in TF32.
    torch.testing.assert_close(
        (loss, gradients(model)), one_wave_at_a_time(), check_device=False, rtol=5e-3, atol=1e-4
    )


def device_ids_are_honoured_on_cuda(rank):
    """Over NCCL where each rank has a GPU, and over gloo where they share one."""
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    group = None
    if torch.cuda.device_count() > 1 and distributed.is_nccl_available():
        group = distributed.new_group(backend="nccl", timeout=timedelta(seconds=60))
    device_ids_are_honoured(rank, device, group)


CASES = [
    uneven_batches_give_the_full_gradient_in_one_sync_a_step,
    a_rank_may_have_no_batch,
    one_rank_runs_out_going_forward,
    one_rank_runs_out_in_the_middle_of_backward,
    bucket_views_and_zeroed_gradients,
    finding_unused_parameters,
    sparse_gradients,
    a_scaler_steps_alike_on_a_rank_without_batches,
    a_failure_on_one_rank_raises_on_both_and_training_can_go_on,
    plain_steps_and_evaluation_can_come_between,
    what_communicates_by_itself_is_refused,
    all_ranks_get_the_smallest_budget_or_all_raise,
    ddp_is_found_under_exact_and_compile,
    a_plain_step_under_exact_of_compiled_ddp_is_averaged,
    ranks_agree_on_a_budget_under_exact_of_ddp,
    leaves_outside_the_wrapper_get_what_plain_ddp_gives_them,
    device_ids_are_honoured,
]
CUDA_CASES = [device_ids_are_honoured_on_cuda]

if __name__ == "__main__":
    gc.freeze()  # As in the tests' own process: each trial of a budget collects garbage.
    rank, folder, outcomes = int(sys.argv[1]), Path(sys.argv[2]), {}
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    cases = list(CASES)
    if torch.cuda.is_available():
        cases += CUDA_CASES
    for case in cases:
        try:
            case(rank)
            outcomes[case.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[case.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()
