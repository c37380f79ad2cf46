"""An SFTTrainer that gets the stock one's loss and gradients in about half the time on a CPU.

It runs no layer on padding, runs the opening that a batch's rows share once, and scores only labelled positions.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from trl import SFTTrainer


def attention(module, query, key, value, mask, *, order, lengths, n_shared, scaling, **_):
    """Causal attention within each row. `order` lays the flat sequence out as whole rows, one after another."""
    rows = zip(*(part.index_select(2, order).split(lengths, dim=2) for part in (query, key, value)), strict=True)
    first, *others = (
        scaled_dot_product_attention(*row, is_causal=True, scale=scaling, enable_gqa=True) for row in rows
    )
    return torch.cat([first, *(row[:, :, n_shared:] for row in others)], dim=2).transpose(1, 2), None


AttentionInterface.register("unpadded", attention)


def skip_padding(model):
    """Until `del decoder.forward`, the decoder trains on its right-padded batches without the padding."""
    decoder = model.get_decoder()
    stock = decoder.forward

    def forward(input_ids=None, attention_mask=None, **others):
        if not decoder.training:
            return stock(input_ids=input_ids, attention_mask=attention_mask, **others)
        flat = attention_mask.bool()
        n_shared = int(((input_ids == input_ids[0]) & flat).all(dim=0).cumprod(dim=0).sum())
        flat[1:, :n_shared] = False
        padded = flat.flatten().cumsum(dim=0).view_as(input_ids) - 1
        padded[:, :n_shared] = padded[0, :n_shared].clone()

        usual = model.config._attn_implementation
        model.config._attn_implementation = "unpadded"
        output = stock(
            input_ids=input_ids[flat][None],
            position_ids=flat.nonzero()[None, :, 1],
            order=padded[attention_mask == 1],
            lengths=attention_mask.sum(dim=1).tolist(),
            n_shared=n_shared,
        )
        model.config._attn_implementation = usual
        output.last_hidden_state = output.last_hidden_state[0][padded]
        return output

    decoder.forward = forward
    return decoder


class UnpaddedTrainer(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if hasattr(model, "get_base_model"):  # LoRA's layers are inside it.
            model = model.get_base_model()
        with self.accelerator.autocast():
            return self._loss(model, inputs)

    def _loss(self, model, inputs):
        decoder = skip_padding(model)
        labels = inputs["labels"][:, 1:]
        hidden = decoder(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
        del decoder.forward
        logits = model.get_output_embeddings()(hidden[:, :-1][labels != -100])
        return torch.nn.functional.cross_entropy(logits.float(), labels[labels != -100])
