"""Stopping criteria that see at a glance when no sequence can stop."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from kernel_loader.integrations.transformers.generate.scores import computed

_OF_MAX_LENGTH = {"max_length", "max_position_embeddings"}
_OF_EOS = {"eos_token_id"}


class Criteria(StoppingCriteriaList):  # type: ignore[misc]
    """For tokens on a CPU. The stock code decides at each step where anything may happen."""

    def __call__(self, input_ids: Any, scores: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and input_ids.dim() == 2 and self._all_go_on(input_ids):
            return input_ids.new_zeros(input_ids.shape[0], dtype=torch.bool)
        scores = computed(scores) if type(scores) is tuple else scores
        return super().__call__(input_ids, scores, *args, **kwargs)

    def _all_go_on(self, input_ids: Tensor) -> bool:
        length = input_ids.shape[1]
        for criterion in self:
            kind = type(criterion)
            if kind is MaxLengthCriteria and vars(criterion).keys() == _OF_MAX_LENGTH:
                positions = criterion.max_position_embeddings  # past which it warns
                if length >= criterion.max_length or (positions is not None and length > positions):
                    return False
            elif kind is EosTokenCriteria and vars(criterion).keys() == _OF_EOS:
                ends = criterion.eos_token_id
                if ends.dim() != 1 or not {*ends.tolist()}.isdisjoint(input_ids[:, -1].tolist()):
                    return False
            else:
                return False
        return True
