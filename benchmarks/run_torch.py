"""Times a hand-written PyTorch loop, with no DataLoader, logging or checkpoints. Runs in the peers' environment."""

import itertools
import sys

import torch
import workloads
from torch import nn


class LanguageModel(nn.Module):
    def __init__(self, vocab_size, d_model, d_ff, n_layers, n_heads, max_len):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocab_size, d_model), nn.Parameter(torch.zeros(max_len, d_model))
        block = nn.TransformerEncoderLayer(d_model, n_heads, d_ff, dropout=0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, n_layers, nn.LayerNorm(d_model), enable_nested_tensor=False)
        self.head, self.mask = nn.Linear(d_model, vocab_size), nn.Transformer.generate_square_subsequent_mask(max_len)

    def forward(self, tokens):
        x = self.embedding(nn.functional.pad(tokens[:, :-1], (1, 0))) + self.positions
        return self.head(self.blocks(x, self.mask, is_causal=True))


class NatureCNN(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
        convolutions = [layer for shape in shapes for layer in (nn.Conv2d(*shape), nn.ReLU())]
        self.layers = nn.Sequential(*convolutions, nn.Flatten(), mlp(7 * 7 * 64, 512, workloads.N_ACTIONS))

    def forward(self, frames):
        return self.layers(frames / 255)


def mlp(*widths):
    layers = [layer for sizes in itertools.pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


MODELS = {
    "atari-update": NatureCNN,
    "lm": lambda: LanguageModel(**workloads.LM),
    "mlp": lambda: mlp(784, *workloads.MLP_WIDTHS),
}


def updates_per_second(workload):
    inputs, labels = map(torch.from_numpy, workloads.labeled_data(workload))
    model = MODELS[workload]()
    optimizer, work = torch.optim.Adam(model.parameters(), workloads.LEARNING_RATE), workloads.SUPERVISED[workload]
    batches = (batch for _ in itertools.count() for batch in torch.randperm(len(labels)).split(work["batch_size"]))

    def train(n_steps):
        for batch in itertools.islice(batches, n_steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]).flatten(0, -2), labels[batch].flatten()).backward()
            optimizer.step()

    train(10)
    return workloads.rate_of(train, work["n_steps"])


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    print(*updates_per_second(sys.argv[1]))
