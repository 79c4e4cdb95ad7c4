import pickle
import unittest

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import MTSimpleMLP, SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.rwalk import RWalkPlugin
from avalanche.training.utils import ParamData
from torch.utils.data import TensorDataset


def make_stream(task_labels=False):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(48, 4), torch.arange(48) % 6)
    return nc_benchmark(data, data, 3, task_labels, shuffle=False).train_stream


def make_strategy(plugin, model=None, **options):
    model = model or SimpleMLP(6, input_size=4, hidden_size=5, drop_rate=0)
    return Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        plugins=[plugin],
        evaluator=EvaluationPlugin(),
        **{"train_mb_size": 4, **options},
    )


def weights(strategy):
    return {n: p.detach().clone() for n, p in strategy.model.named_parameters()}


class RWalkTest(unittest.TestCase):
    def test_one_step_gives_the_importance_of_the_equations(self):
        plugin, stream = RWalkPlugin(delta_t=10), make_stream()
        strategy = make_strategy(plugin, train_mb_size=16)
        strategy.train(stream[0])
        g = {name: p.grad for name, p in strategy.model.named_parameters()}
        fisher = {name: 0.9 * entry**2 for name, entry in g.items()}
        score = {
            name: 0.1 * entry**2 / (fisher[name] * (0.1 * entry) ** 2 / 2 + 1e-3)
            for name, entry in g.items()
        }
        most = [max(entry.max() for entry in part.values()) for part in (fisher, score)]
        for name in g:
            expected = fisher[name] / most[0] + score[name] / most[1]
            torch.testing.assert_close(plugin.exp_penalties[name].data, expected)

    def test_the_penalty_joins_the_loss_and_its_gradient(self):
        plugin, stream = RWalkPlugin(ewc_lambda=3), make_stream()
        strategy = make_strategy(plugin)
        strategy.train(stream[0])
        params = dict(strategy.model.named_parameters())
        for param in params.values():
            param.data += 0.5
            param.grad = torch.zeros_like(param)
        strategy.loss = torch.zeros(())
        plugin.after_backward(strategy)
        omega = {name: entry.data for name, entry in plugin.exp_penalties.items()}
        total = sum(entry.sum() for entry in omega.values())
        torch.testing.assert_close(strategy.loss, 3 * 0.25 * total)
        for name, param in params.items():
            torch.testing.assert_close(param.grad, 3 * omega[name])

    def test_a_step_has_one_pass_in_train_mode(self):
        strategy, modes = make_strategy(RWalkPlugin()), []
        strategy.model.register_forward_hook(lambda m, *_: modes.append(m.training))
        strategy.train(make_stream())
        self.assertEqual(modes, [True] * 12)

    def test_new_heads_train_and_are_then_held(self):
        plugin = RWalkPlugin()
        strategy = make_strategy(plugin, MTSimpleMLP(input_size=4, hidden_size=5))
        strategy.train(make_stream(task_labels=True))
        for name, param in strategy.model.named_parameters():
            self.assertEqual(plugin.exp_penalties[name].shape, param.shape)
            self.assertTrue(plugin.exp_penalties[name].data.any())

    def test_a_pickled_plugin_goes_on_as_the_original(self):
        results = []
        for pickles in False, True:
            stream, strategy = make_stream(), make_strategy(RWalkPlugin(1))
            for experience in stream:
                if pickles:
                    strategy.plugins[0] = pickle.loads(
                        pickle.dumps(strategy.plugins[0])
                    )
                strategy.train(experience)
            results.append(weights(strategy))
        torch.testing.assert_close(*results, rtol=0, atol=0)

    def test_a_checkpoint_of_the_earlier_plugin_keeps_its_penalty(self):
        plugin, stream = RWalkPlugin.__new__(RWalkPlugin), make_stream()
        strategy = make_strategy(plugin)

        def filled(value):
            shapes = weights(strategy).items()
            return {n: ParamData(n, init_tensor=0 * w + value) for n, w in shapes}

        state = {"ewc_lambda": 2, "ewc_alpha": 0.9, "delta_t": 10}
        state.update(exp_params=filled(0), exp_penalties=filled(1))
        state.update(exp_scores=filled(1e9), iter_importance=filled(1))
        plugin.__setstate__(state)
        strategy.loss = torch.zeros(())
        plugin.after_backward(strategy)
        total = sum(entry.square().sum() for entry in weights(strategy).values())
        torch.testing.assert_close(strategy.loss, 2 * total)
        strategy.train(stream[0])
        scores = torch.cat(
            [entry.data.flatten() for entry in plugin.exp_scores.values()]
        )
        self.assertLess(scores.min(), 0.6 * scores.max())  # the new task counts


if __name__ == "__main__":
    unittest.main()
