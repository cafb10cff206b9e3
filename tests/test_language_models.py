"""The manual's route from packed rows to a Hugging Face model."""

import pytest
import torch
import transformers
from documents import drawn, segments_of, stored

import tfbridge as tb
from examples.language_model import for_model


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_a_packed_document_has_the_loss_that_it_has_alone(tmp_path, method):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=200, n_positions=16, n_embd=16, n_layer=2, n_head=2, initializer_range=0.5
    )
    config.use_cache = False
    model = transformers.GPT2LMHeadModel(config).double().eval()
    (batch,) = stored(tmp_path, drawn(14, 12)).pack(16, "ids", method=method).batch(99)

    def losses(input_ids, labels, **rest):
        logits = model(input_ids, **rest).logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")

    inputs = for_model(batch)
    packed, mixed = losses(**inputs), losses(inputs["input_ids"], inputs["labels"])
    leaked = 0
    for row, segments in enumerate(segments_of([batch])):
        for number, segment in enumerate(segments, 1):
            own = batch["segment_ids"][row, 1:] == number
            alone = losses(*[torch.tensor([segment])] * 2).sum()
            torch.testing.assert_close(packed[row, own].sum(), alone)
            leaked += not torch.isclose(mixed[row, own].sum(), alone)
    assert leaked > 3, "without the positions, documents must see each other"
    assert not packed[batch["segment_ids"][:, 1:] == 0].any()


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="goes first"):
        type("Trainer", (transformers.Trainer, tb.TrainerMixin), {})
