"""A first layer that skips zeros must compute what the dense one does."""

import numpy as np
import pytest
import torch

import featuredb as fdb
import gnn
from gnn.sparse import SparseRows, worth_compressing


def words(rows, width, density=0.02):
    generator = torch.Generator().manual_seed(0)
    counts = torch.randint(1, 9, (rows, width), generator=generator)
    counts[::7] = 0
    return counts * (torch.rand(rows, width, generator=generator) < density)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "uint8", "int16", "int64", "bool"])
@pytest.mark.parametrize("shape", [(3, 40, 0.0), (9, 700, 0.02), (2100, 30, 0.3)], ids=["zero", "wide", "in blocks"])
def test_products_and_gradients_equal_dense_ones(dtype, shape):
    x = words(*shape).to(getattr(torch, dtype))
    for count in (len(x), len(x) - 2):
        matrix = torch.randn(x.shape[1], 5, requires_grad=True)
        grad = torch.randn(count, 5)
        sparse = SparseRows.of(x)[:count] @ matrix
        dense = x[:count].float() @ matrix
        torch.testing.assert_close(sparse, dense, atol=1e-3, rtol=1e-4)
        gradients = [torch.autograd.grad(out, matrix, grad)[0] for out in (sparse, dense)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.fixture
def blocks():
    rng = np.random.default_rng(0)

    def block(num_src, num_dst):
        src = rng.integers(num_dst, num_src, 900)
        dst = np.sort(rng.integers(num_dst, size=900))
        importance = torch.from_numpy(1 + rng.random(900)).float()
        return gnn.Block(torch.from_numpy(src), torch.from_numpy(dst), importance, torch.full((num_src,), 5), num_dst)

    return [block(1100, 600), block(600, 50)]


@pytest.mark.parametrize("name", ["gcn", "gat", "graphsage", "bls-gan"])
def test_a_model_is_the_same_with_and_without_skipping_zeros(blocks, name):
    torch.manual_seed(0)
    x = words(1100, 1000).float()
    model = gnn.Model(gnn.Config(model=name, hidden=16), 1000, 3).eval()
    dense_x = x.clone().requires_grad_()
    assert worth_compressing(x, 600)
    assert not worth_compressing(dense_x, 600)

    sparse = model(x, blocks)
    dense = model(dense_x, blocks)
    torch.testing.assert_close(sparse, dense, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in (sparse, dense)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_users_aggregator_gets_a_tensor(blocks):
    class Own(torch.nn.Linear):
        def forward(self, h, block):
            return super().forward(h[: block.num_dst])

    assert gnn.Model(gnn.Config(hidden=16), 1000, 3, aggregator=Own)(words(1100, 1000), blocks).shape == (50, 3)


def test_a_nan_among_sparse_features_is_named(blocks):
    x = words(1100, 1000).float()
    x[3, 77] = torch.nan
    out = gnn.Model(gnn.Config(model="gcn", hidden=16), 1000, 3)(x, blocks)
    with pytest.raises(fdb.InvalidInputError, match="feature 77 of node 3"):
        gnn.features.check_finite(out, x, np.arange(1100))
