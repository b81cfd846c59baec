"""A small causal language model for the corpus of make_tokens.py."""

from torch import nn


class TinyLM(nn.Module):
    def __init__(self, vocabulary=64, width=32):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.block = nn.TransformerEncoderLayer(width, nhead=4, dim_feedforward=2 * width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, input_ids):
        """Each sequence's next-token loss."""
        inputs, targets = input_ids[:, :-1], input_ids[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1], inputs.device)
        logits = self.head(self.block(self.embedding(inputs), mask, is_causal=True))
        return nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none").mean(dim=1)
