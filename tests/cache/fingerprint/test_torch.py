"""Fingerprints of PyTorch modules, and every usual way to change one."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import servecore as sc

X = torch.arange(8.0).reshape(2, 4)


def network(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.LeakyReLU(0.1), nn.Linear(3, 2)
        return nn.Sequential(*layers).eval()


def memoized(model, **options):
    @sc.Cache("4MiB").memoize(depends_on=[model], **options)
    @torch.no_grad()
    def predict(x):
        return model(x.to(model[0].bias.dtype))

    return predict


def step(optimizer, **options):
    def change(model):
        model(X).square().sum().backward()
        optimizer(model.parameters(), lr=0.1, **options).step()

    return change


def unrecorded(change):
    return torch.no_grad()(change)


def transposed(weight):
    return weight.data.as_strided(weight.shape, (1, len(weight)))


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(network(1).state_dict()),
    "assign": lambda model: model.load_state_dict(network(1).state_dict(), assign=True),
    **{
        f"{optimizer.__name__} {kind}": step(optimizer, **options)
        for optimizer in (torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad)
        for kind, options in [
            ("loop", {"foreach": False}),
            ("foreach", {"foreach": True}),
            ("fused", {"fused": True}),
        ]
    },
    "in place": unrecorded(lambda model: model[3].bias.add_(1)),
    "through a view": lambda model: model.state_dict()["3.bias"][0].add_(1),
    "new data": lambda model: setattr(model[3].bias, "data", torch.ones(2)),
    "from a vector": lambda model: nn.utils.vector_to_parameters(
        torch.ones(29), model.parameters()
    ),
    "transposed data": lambda model: setattr(model[3].weight, "data", transposed(model[3].weight)),
    "buffer": lambda model: model[1].running_mean.add_(1),
    "statistics": lambda model: (model.train()(X), model.eval()),
    "train": lambda model: model.train(),
    "double": lambda model: model.double(),
    "round trip": lambda model: model.half().float(),
    "setting": lambda model: setattr(model[2], "negative_slope", 0.5),
    "new layer": lambda model: model.append(nn.Tanh()),
    "other layer": lambda model: model.__setitem__(2, nn.Tanh()),
    "hook": lambda model: model.register_forward_hook(lambda module, args, output: -output),
    "forward": lambda model: setattr(model[2], "forward", lambda x: x + 1),
    "prune": lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_call_after_a_change_gets_the_new_answer(change):
    model = network()
    predict = memoized(model)
    old = predict(X)
    predict(X)
    assert predict.cache_info().hits == 1
    change(model)
    new = predict(X)
    assert torch.equal(new, predict.__wrapped__(X))
    assert new.tolist() != old.tolist()


def test_equal_modules_agree_and_gradients_do_not_count():
    model = network()
    model(X).sum().backward()
    assert sc.fingerprint(model) == sc.fingerprint(network()) != sc.fingerprint(network(1))


def test_restored_weights_get_their_answers_back():
    model = network()
    predict, saved = memoized(model), copy.deepcopy(model.state_dict())
    predict(X)
    CHANGES["AdamW fused"](model)
    predict(X)
    model.load_state_dict(saved)
    predict(X)
    assert predict.cache_info().hits == 1


def test_weights_that_were_made_in_inference_mode_are_watched():
    with torch.inference_mode():
        model = network()
        predict = memoized(model)
        old = predict(X)
        model[3].bias.add_(1)
        assert torch.allclose(predict(X), old + 1)


def test_a_write_that_is_undone_during_the_call_stores_nothing():
    model, cache = network(), sc.Cache("4MiB")

    @cache.memoize(depends_on=[model])
    @torch.no_grad()
    def predict(x):
        model[3].bias.neg_()
        output = model(x)
        model[3].bias.neg_()
        return output

    predict(X)
    assert cache.stats().entries == 0


def test_an_audit_finds_a_write_through_data_and_clearing_mends_it():
    model = network()
    predict = memoized(model, audit=1)
    old = predict(X)
    model[3].bias.data.add_(1)
    with pytest.warns(sc.AuditWarning):
        predict(X)
    predict.cache_clear()
    assert torch.allclose(predict(X), old + 1)


def test_tensors_differ_by_dtype_shape_layout_and_data():
    ones = torch.ones(2, 2)
    tensors = [ones, ones.flatten(), ones.bfloat16(), ones.half(), ones * 2, ones[:0], ones[0, 0]]
    tensors += ones.to_sparse(), (ones * 2).to_sparse(), ones * 1j, (ones * 1j).conj()
    assert len({sc.fingerprint(each) for each in tensors}) == len(tensors)
    assert sc.fingerprint(X.T) == sc.fingerprint(X.T.contiguous())


def test_a_module_without_data_is_refused():
    with pytest.raises(TypeError, match=r"things\[0\]\.0\.weight: it is on the meta device"):
        sc.fingerprint(network().to("meta"))


def test_a_global_module_counts_even_if_it_is_not_listed():
    script = {"__name__": "__main__", "model": network()}
    predict = sc.Cache("4MiB").memoize(depends_on=[])(eval("lambda x: model(x).tolist()", script))
    old = predict(X)
    CHANGES["load_state_dict"](script["model"])
    assert predict(X) == predict.__wrapped__(X) != old
