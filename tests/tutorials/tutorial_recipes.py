"""Recipes in the style of tutorials and forum answers. Their habits are the point, so do not tidy them."""

import math
import random
import sqlite3
import time
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import Dataset, IterableDataset, TensorDataset, get_worker_info, random_split

from acctrain import Data, Gather, Mean, Recipe

TRAIN, VAL, BATCH = 44, 12, 8
N = TRAIN + VAL


@dataclass
class Tutorial(Recipe):
    files: str = ""
    """The folder that `write_files` filled."""
    noise: bool = False

    steps = 12  # two epochs
    has_noise = False
    excuse = None  # where the plain loop's result cannot be promised, a pattern for the message that must say so

    def build_optimizer(self, model, config):
        return optim.SGD(model.parameters(), lr=config.lr, momentum=0.9)

    def after_step(self, model, step):
        """What the tutorial's loop does after `optimizer.step()`. A callback runs it."""


def write_files(folder):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(N, 3)), columns=["age", "income", "debt"])
    table["default"] = (table["debt"] > 0.5).astype(int)
    table.to_csv(folder / "loans.csv", index=False)
    rng.random((N, 16), dtype=np.float32).tofile(folder / "images.dat")
    rng.normal(size=(2 * N, 750)).astype(np.float32).tofile(folder / "signals.bin")  # no stray read runs off its end
    connection = sqlite3.connect(folder / "pairs.db")
    connection.execute("CREATE TABLE pairs (center INTEGER, context INTEGER)")
    connection.executemany("INSERT INTO pairs VALUES (?, ?)", rng.integers(30, size=(N, 2)).tolist())
    connection.commit()
    connection.close()
    for name, count in ("train", TRAIN), ("val", VAL):
        lines = [" ".join(map(str, [i % 3, *rng.integers(30, size=2 + i % 5)])) for i in range(count)]
        (folder / f"news-{name}.txt").write_text("\n".join(lines))


def split(dataset, **options):
    train_set, val_set = random_split(dataset, [TRAIN, VAL])
    return Data(train_set, eval=val_set, **options)


def blobs():
    X = torch.randn(N, 6)
    return TensorDataset(X, (X[:, 0] + X[:, 1] > 0).long())


class Digits(Dataset):
    def __init__(self, transform=None):
        self.images = np.random.randint(0, 256, (N, 8, 8), dtype=np.uint8)
        self.labels = np.random.randint(0, 3, N)
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, idx):
        image = self.images[idx]
        if self.transform:
            image = self.transform(image)
        return torch.from_numpy(image.copy()).float().div(255).unsqueeze(0), int(self.labels[idx])


class ConvNet(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.dropout = nn.Dropout2d(p)
        self.fc = nn.Linear(4 * 3 * 3, 3)

    def forward(self, x):
        x = self.dropout(F.max_pool2d(F.relu(self.conv(x)), 2))
        return F.log_softmax(self.fc(torch.flatten(x, 1)), dim=1)


class CnnWithMixup(Tutorial):
    has_noise = True

    def build_data(self):
        return split(Digits((lambda img: np.fliplr(img) if np.random.rand() < 0.5 else img) if self.noise else None))

    def build_model(self):
        return ConvNet(0.25 * self.noise).to(memory_format=torch.channels_last)

    def build_optimizer(self, model, config):
        return optim.Adadelta(model.parameters(), lr=1.0)

    def loss(self, model, batch):
        data, target = batch
        lam = np.random.beta(0.4, 0.4) if self.noise and model.training else 1.0
        index = torch.randperm(data.size(0))
        output = model(lam * data + (1 - lam) * data[index])
        return lam * F.nll_loss(output, target) + (1 - lam) * F.nll_loss(output, target[index])


class Loans(Dataset):
    def __init__(self, csv_file):
        self.frame = pd.read_csv(csv_file)

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, idx):
        row = self.frame.iloc[idx]
        return {"features": row.iloc[:-1].to_numpy(dtype="float32"), "label": int(row["default"]), "id": f"loan {idx}"}


class CsvWithClassWeights(Tutorial):
    """The criterion divides by the sum of the batch's weights, not by its size."""

    excuse = "Mean"

    def build_data(self):
        return split(Loans(Path(self.files, "loans.csv")))

    def build_model(self):
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0]))
        return nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))

    def loss(self, model, batch):
        return self.criterion(model(batch["features"]), batch["label"])


class CharModel(nn.Module):
    def __init__(self, n_chars, p):
        super().__init__()
        self.embed = nn.Embedding(n_chars, 8)
        self.gru = nn.GRU(8, 8, num_layers=2, dropout=p, batch_first=True)
        self.fc = nn.Linear(8, n_chars)

    def forward(self, x, hidden=None):
        out, hidden = self.gru(self.embed(x), hidden)
        return self.fc(out), hidden


class CharRnnThatSamples(Tutorial):
    """Sampling leaves the model in evaluation mode. The tutorial's loop calls `model.train()` before each step."""

    has_noise = True

    def build_data(self):
        text = "a small cat sat on a warm mat and a tall dog ran to a cold pond at dawn"
        self.stoi = {ch: i for i, ch in enumerate(sorted(set(text)))}
        encoded = torch.tensor([self.stoi[ch] for ch in text])
        return split([(encoded[i : i + 5], encoded[i + 1 : i + 6]) for i in range(N)])

    def build_model(self):
        return CharModel(len(self.stoi), 0.3 * self.noise)

    def loss(self, model, batch):
        x, y = batch
        return F.cross_entropy(model(x)[0].reshape(-1, len(self.stoi)), y.reshape(-1))

    def after_step(self, model, step):
        if step % 3 == 0:
            model.eval()
            char, hidden = torch.tensor([[self.stoi["a"]]]), None
            for _ in range(3):
                logits, hidden = model(char, hidden)
                char = torch.multinomial(logits[0].softmax(-1), 1)


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 6, padding_idx=0)
        self.lstm = nn.LSTM(6, 6, bidirectional=True, batch_first=True)
        self.fc = nn.Linear(12, 1)

    def forward(self, text, lengths):
        self.lstm.flatten_parameters()
        _, (hidden, _) = self.lstm(pack_padded_sequence(self.embedding(text), lengths.cpu(), batch_first=True))
        return self.fc(torch.cat((hidden[-2], hidden[-1]), dim=1)).squeeze(1)


def sort_and_pad(batch):
    batch.sort(key=lambda pair: len(pair[0]), reverse=True)
    texts, labels = zip(*batch, strict=True)
    return pad_sequence(texts, batch_first=True), torch.tensor([len(t) for t in texts]), torch.tensor(labels)


class PackedLstm(Tutorial):
    """The collate function sorts its batch, and `summarize` counts on the dataset's order."""

    def build_data(self):
        reviews = [(torch.randint(1, 20, (random.randint(2, 7),)), float(i % 2)) for i in range(N)]
        self.val_lengths = [len(text) for text, _ in reviews[TRAIN:]]
        return Data(reviews[:TRAIN], eval=reviews[TRAIN:], collate=sort_and_pad)

    def build_model(self):
        return Sentiment()

    def loss(self, model, batch):
        text, lengths, labels = batch
        return {"loss": F.binary_cross_entropy_with_logits(model(text, lengths), labels), "lengths": Gather(lengths)}

    def summarize(self, metrics):
        return {"in_order": metrics["lengths"].tolist() == self.val_lengths}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 8)
        self.encoder = nn.GRU(8, 8)
        self.decoder = nn.GRUCell(8, 8)
        self.out = nn.Linear(8, 12)

    def forward(self, src, trg, teacher_forcing_ratio):
        hidden = self.encoder(self.embedding(src))[1][0]
        outputs = torch.zeros(len(trg), trg.shape[1], 12)
        token = trg[0]
        for t in range(1, len(trg)):
            hidden = self.decoder(self.embedding(token), hidden)
            outputs[t] = self.out(hidden)
            token = trg[t] if random.random() < teacher_forcing_ratio else outputs[t].argmax(1)
        return outputs


class Seq2Seq(Tutorial):
    """Its batches have time first."""

    has_noise = True

    def build_data(self):
        sources = torch.randint(2, 12, (N, 4))
        pairs = [(src, torch.cat([torch.tensor([1]), src.flip(0)[: 1 + i % 4]])) for i, src in enumerate(sources)]
        return split(pairs, collate=lambda batch: [pad_sequence(side) for side in zip(*batch, strict=True)])

    def build_model(self):
        return Translator()

    def loss(self, model, batch):
        src, trg = batch
        output = model(src, trg, (0.5 if self.noise else 1.0) if model.training else 0.0)
        total = F.cross_entropy(output[1:].view(-1, 12), trg[1:].reshape(-1), ignore_index=0, reduction="sum")
        return Mean(total, (trg[1:] != 0).sum())


class MappedImages(Dataset):
    def __init__(self, folder):
        self.data = np.memmap(Path(folder, "images.dat"), dtype="float32", mode="r", shape=(N, 16))

    def __len__(self):
        return self.data.shape[0]

    def __getitem__(self, index):
        return torch.tensor(self.data[index])


class VAE(nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.sample = sample
        self.fc_mu, self.fc_logvar, self.decoder = nn.Linear(16, 3), nn.Linear(16, 3), nn.Linear(3, 16)
        self.num_iter = 0

    def forward(self, x):
        mu, logvar = self.fc_mu(x), self.fc_logvar(x)
        z = mu + torch.randn_like(mu) * torch.exp(0.5 * logvar) if self.sample else mu
        return torch.sigmoid(self.decoder(z)), -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())


class VaeWithSummedLoss(Tutorial):
    has_noise = True
    excuse = "Mean"

    def build_data(self):
        return split(MappedImages(self.files))

    def build_model(self):
        return VAE(self.noise)

    def build_optimizer(self, model, config):
        return optim.SGD(model.parameters(), lr=0.01)

    def loss(self, model, x):
        recon, kld = model(x)
        return F.binary_cross_entropy(recon, x, reduction="sum") + kld


class VaeWithKlAnnealing(Tutorial):
    """The step counter is a plain attribute of the model."""

    def build_data(self):
        return split(MappedImages(self.files))

    def build_model(self):
        return VAE(sample=False)

    def loss(self, model, x):
        if model.training:
            model.num_iter += 1
        recon, kld = model(x)
        return F.mse_loss(recon, x) + min(1.0, model.num_iter / 10) * kld / len(x)


Pair = namedtuple("Pair", "center context negatives")


class Pairs(Dataset):
    def __init__(self, path, noise):
        self.cursor = sqlite3.connect(path).cursor()
        self.noise = noise

    def __len__(self):
        return self.cursor.execute("SELECT COUNT(*) FROM pairs").fetchone()[0]

    def __getitem__(self, idx):
        center, context = self.cursor.execute("SELECT * FROM pairs WHERE rowid = ?", (idx + 1,)).fetchone()
        return Pair(center, context, np.random.choice(30, 3) if self.noise else (context + np.arange(1, 4)) % 30)


class SkipGram(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_embed, self.out_embed = nn.Embedding(30, 6, sparse=True), nn.Embedding(30, 6, sparse=True)
        self.in_embed.weight.data.uniform_(-0.5, 0.5)

    def forward(self, center, context, negatives):
        v = self.in_embed(center)
        positive = F.logsigmoid((v * self.out_embed(context)).sum(1))
        negative = F.logsigmoid(-torch.bmm(self.out_embed(negatives), v.unsqueeze(2))).sum((1, 2))
        return -(positive + negative).mean()


class Word2VecFromSqlite(Tutorial):
    has_noise = True

    def build_data(self):
        return split(Pairs(Path(self.files, "pairs.db"), self.noise))

    def build_model(self):
        return SkipGram()

    def build_optimizer(self, model, config):
        return optim.SparseAdam(list(model.parameters()), lr=0.01)

    def loss(self, model, batch):
        return model(batch.center, batch.context, batch.negatives)


class News(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        info = get_worker_info()
        with open(self.path) as f:
            for i, line in enumerate(f):
                if info is None or i % info.num_workers == info.id:
                    label, *tokens = map(int, line.split())
                    yield label, torch.tensor(tokens)


def with_offsets(batch):
    labels, texts = zip(*batch, strict=True)
    offsets = torch.tensor([0] + [len(text) for text in texts[:-1]]).cumsum(0)
    return torch.tensor(labels), torch.cat(texts), offsets


class BagModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.EmbeddingBag(30, 6, sparse=True)
        self.fc = nn.Linear(6, 3)

    def forward(self, text, offsets):
        return self.fc(self.embedding(text, offsets))


class EmbeddingBagFromStream(Tutorial):
    def build_data(self):
        train_iter, val_iter = (News(Path(self.files, f"news-{name}.txt")) for name in ("train", "val"))
        return Data(train_iter, eval=val_iter, collate=with_offsets)

    def build_model(self):
        return BagModel()

    def build_optimizer(self, model, config):
        return optim.SGD(model.parameters(), lr=1.0)

    def loss(self, model, batch):
        label, text, offsets = batch
        predicted = model(text, offsets)
        accuracy = (predicted.argmax(1) == label).sum().item() / label.size(0)
        return {"loss": F.cross_entropy(predicted, label), "accuracy": accuracy}


def sinusoids(length, d_model):
    angles = torch.arange(length).unsqueeze(1) * torch.exp(torch.arange(0, d_model, 2) * -math.log(1e4) / d_model)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class TransformerModel(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.embedding = nn.Embedding(15, 8)
        self.register_buffer("pe", sinusoids(4, 8))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, p, batch_first=True), 1)
        self.head = nn.Linear(8, 15, bias=False)
        self.head.weight = self.embedding.weight
        self.src_mask = None

    def forward(self, src):
        length = src.size(1)
        if self.src_mask is None or self.src_mask.size(0) != length:
            self.src_mask = nn.Transformer.generate_square_subsequent_mask(length)
        if length > self.pe.size(0):
            self.pe = sinusoids(length, 8)
        return self.head(self.encoder(self.embedding(src) + self.pe[:length], self.src_mask))


class TransformerWithCachedMask(Tutorial):
    """The cached mask changes no result, so it deserves no warning."""

    has_noise = True
    length = 4

    def build_data(self):
        return split(TensorDataset(torch.randint(15, (N, self.length + 1))))

    def build_model(self):
        return TransformerModel(0.1 * self.noise)

    def loss(self, model, batch):
        (tokens,) = batch
        return F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])


class TransformerWithGrowingBuffer(TransformerWithCachedMask):
    """The table of positions is made longer when a longer input comes."""

    has_noise = False
    length = 6


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.utils.spectral_norm(nn.Linear(6, 8))
        self.fc2 = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.fc3 = nn.Linear(8, 1)

    def forward(self, x):
        self.fc3.weight.data.clamp_(-0.3, 0.3)
        return self.fc3(torch.tanh(self.fc2(torch.tanh(self.fc1(x)))))


class CriticWithGradientPenalty(Tutorial):
    """Spectral norm, weight norm, and weights that the forward pass clamps."""

    def build_data(self):
        return split(blobs())

    def build_model(self):
        return Critic()

    def loss(self, model, batch):
        x, real = batch
        score = model(x.requires_grad_(True))
        loss = (score.squeeze(1) * (1 - 2 * real)).mean()
        if model.training:
            (gradients,) = torch.autograd.grad(score, x, torch.ones_like(score), create_graph=True)
            loss = loss + ((gradients.norm(2, dim=1) - 1) ** 2).mean()
        return loss


class Classifier(Tutorial):
    def build_data(self):
        return split(blobs())

    def loss(self, model, batch):
        inputs, labels = batch
        return F.cross_entropy(model(inputs), labels)


class LazyLayers(Classifier):
    excuse = "build_model"

    def build_model(self):
        return nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(2))


class BackboneThawedLater(Classifier):
    def build_model(self):
        model = nn.Sequential(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU()), nn.Linear(8, 2))
        for param in model[0].parameters():
            param.requires_grad = False
        return model

    def loss(self, model, batch):
        model[0].eval()  # keep the pretrained statistics
        return super().loss(model, batch)

    def after_step(self, model, step):
        if step == 2:
            for param in model[0].parameters():
                param.requires_grad = True


class MatrixFactorization(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(10, 4), nn.Embedding(12, 4)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1)


class RatingsWithStepLr(Tutorial):
    """It brings its own scheduler."""

    excuse = "Return it from the recipe's build_schedule"

    def build_data(self):
        return split(TensorDataset(torch.randint(10, (N,)), torch.randint(12, (N,)), torch.randint(1, 6, (N,)).float()))

    def build_model(self):
        return MatrixFactorization()

    def build_optimizer(self, model, config):
        optimizer = optim.Adam(model.parameters(), lr=config.lr)
        self.scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.1)
        return optimizer

    def loss(self, model, batch):
        user, item, rating = batch
        return F.mse_loss(model(user, item), rating)

    def after_step(self, model, step):
        self.scheduler.step()


class VQVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 3), nn.Linear(3, 6)
        self.register_buffer("codebook", torch.randn(4, 3))
        self.register_buffer("cluster_size", torch.ones(4))
        self.register_buffer("embed_avg", self.codebook.clone())

    def forward(self, x):
        z = self.encoder(x)
        one_hot = F.one_hot(torch.cdist(z, self.codebook).argmin(1), 4).float()
        quantized = one_hot @ self.codebook
        if self.training:
            self.cluster_size.data.mul_(0.9).add_(one_hot.sum(0), alpha=0.1)
            self.embed_avg.data.mul_(0.9).add_(one_hot.T @ z.detach(), alpha=0.1)
            self.codebook.data.copy_(self.embed_avg / (self.cluster_size.unsqueeze(1) + 1e-5))
        return self.decoder(z + (quantized - z).detach()), F.mse_loss(z, quantized)


class VqVaeWithEmaCodebook(Classifier):
    excuse = "codebook|cluster_size|embed_avg"

    def build_model(self):
        return VQVAE()

    def loss(self, model, batch):
        recon, commitment = model(batch[0])
        return F.mse_loss(recon, batch[0]) + 0.25 * commitment


class Signals(Dataset):
    def __init__(self, path):
        self.file = open(path, "rb")  # noqa: SIM115

    def __len__(self):
        return N

    def __getitem__(self, idx):
        self.file.seek(idx * 3000)
        time.sleep(0.001)  # makes a race between workers certain, where it would spoil one row in a thousand
        record = np.frombuffer(self.file.read(3000), dtype=np.float32)
        return torch.tensor(record[:6]), int(record[0] > 0)


class FileOpenedInInit(Classifier):
    """Forked workers share the position of a file that is already open."""

    def build_data(self):
        return split(Signals(Path(self.files, "signals.bin")))

    def build_model(self):
        return nn.Linear(6, 2)


class Measurements(Dataset):
    def __init__(self):
        self.X = np.random.normal(5, 2, (N, 6)).astype(np.float32)

    def __len__(self):
        return len(self.X)

    def __getitem__(self, idx):
        x = torch.from_numpy(self.X[idx])
        x -= 5
        x /= 2
        return x


class AutoencoderNormalisingInPlace(Tutorial):
    """Each read changes the stored row. Over one epoch, the plain loop reads each row once and is right."""

    steps = 6

    def build_data(self):
        return split(Measurements())

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 6))

    def loss(self, model, x):
        return F.mse_loss(model(x), x)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(1, 6, batch_first=True)
        self.linear = nn.Linear(6, 1)
        self.hidden = None

    def forward(self, x):
        if self.hidden is not None and self.hidden.size(1) != x.size(0):
            self.hidden = None
        out, hidden = self.rnn(x, self.hidden)
        self.hidden = hidden.detach()
        return self.linear(out[:, -1])


class StatefulRnn(Tutorial):
    def build_data(self):
        wave = torch.sin(torch.arange(N + 3) / 3).unsqueeze(1)
        return split([(wave[i : i + 3], wave[i + 3]) for i in range(N)])

    def build_model(self):
        return Forecaster()

    def loss(self, model, batch):
        seq, target = batch
        return F.mse_loss(model(seq), target)


class PhysicsInformed(Tutorial):
    """Solves u' = -u. The loss takes a derivative in evaluation too."""

    excuse = "enable_grad"

    def build_data(self):
        return split(torch.rand(N, 1))

    def build_model(self):
        return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, model, t):
        u = model(t.requires_grad_(True))
        (du_dt,) = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)
        return ((du_dt + u) ** 2).mean() + (model(torch.zeros(1, 1)) - 1).pow(2).mean()


class TinyBert(Tutorial):
    has_noise = True

    def build_data(self):
        from datasets import Dataset

        ids = np.random.randint(1, 30, (N, 6))
        dataset = Dataset.from_dict({"input_ids": ids.tolist(), "labels": (ids[:, 0] % 2).tolist()})
        dataset = dataset.map(lambda example: {"attention_mask": [1] * 5 + [example["labels"]]})
        splits = dataset.with_format("torch").train_test_split(test_size=VAL)
        return Data(splits["train"], eval=splits["test"])

    def build_model(self):
        from transformers import BertConfig, BertForSequenceClassification

        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        dropout = {"hidden_dropout_prob": 0.1 * self.noise, "attention_probs_dropout_prob": 0.1 * self.noise}
        return BertForSequenceClassification(BertConfig(vocab_size=30, max_position_embeddings=8, **sizes, **dropout))

    def loss(self, model, batch):
        return model(**batch).loss


TUTORIALS = [
    CnnWithMixup,
    CsvWithClassWeights,
    CharRnnThatSamples,
    PackedLstm,
    Seq2Seq,
    VaeWithSummedLoss,
    VaeWithKlAnnealing,
    Word2VecFromSqlite,
    EmbeddingBagFromStream,
    TransformerWithCachedMask,
    TransformerWithGrowingBuffer,
    CriticWithGradientPenalty,
    LazyLayers,
    BackboneThawedLater,
    RatingsWithStepLr,
    VqVaeWithEmaCodebook,
    FileOpenedInInit,
    AutoencoderNormalisingInPlace,
    StatefulRnn,
    PhysicsInformed,
    TinyBert,
]
