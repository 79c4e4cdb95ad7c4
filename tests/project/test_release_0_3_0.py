"""A Kronecker state that release 0.3.0 stored, after ``protect`` and two tasks.

That release had the recurrent layer and the embedding on the diagonal, and summed the
tasks. The file has the state, the model, and its penalty at other weights.
"""

import pytest
import torch
from sample_files import ROOT
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from rwalk_avalanche import RWalk

STORED = ROOT / "tests/fixtures/0.3.0/kronecker.pt"


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(6, 3), nn.LSTM(3, 4, batch_first=True)
        self.hidden, self.head = nn.Linear(4, 5), nn.Linear(5, 6)

    def forward(self, tokens):
        return self.head(self.hidden(self.lstm(self.words(tokens))[0][:, -1]).tanh())


def task(number):
    labels = torch.tensor([2 * number, 2 * number + 1] * 4)
    return TensorDataset(labels[:, None].repeat(1, 2), labels)


def learn(rwalk, data):
    with rwalk.task(
        optimizer := torch.optim.Adam(rwalk.model.parameters(), 0.05), data
    ):
        for _ in range(40):
            optimizer.zero_grad()
            F.cross_entropy(rwalk.model(data.tensors[0]), data.tensors[1]).backward()
            optimizer.step()


def loaded():
    stored, rwalk = torch.load(STORED, weights_only=True), RWalk(
        Reader(), fisher="kronecker"
    )
    rwalk.model.load_state_dict(stored["model"])
    rwalk.load_state_dict(stored["state"], rwalk.model)
    return rwalk, stored


def test_it_gives_the_same_penalty():
    (rwalk, stored), other = loaded(), Reader()
    other.load_state_dict(stored["other_model"])
    assert rwalk.penalty(other) == pytest.approx(stored["penalty"], rel=1e-5)
    torch.testing.assert_close(rwalk.importance, stored["importance"])


def test_it_trains_on_and_still_holds_the_old_diagonal():
    rwalk, stored = loaded()
    learn(rwalk, task(2))
    x, y = task(2).tensors
    assert rwalk.model(x)[:, 4:].argmax(1).equal(y - 4)
    state, name = rwalk.state_dict()["penalties"][0], "lstm.weight_hh_l0"
    old_fisher = stored["state"]["penalties"][0]["rest_fisher"][name]
    torch.testing.assert_close(state["rest_fisher"][name], old_fisher * 5)
    assert name in state["blocks"]
