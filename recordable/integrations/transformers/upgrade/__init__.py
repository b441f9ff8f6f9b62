"""Load and restore what an earlier version of transformers saved, and weights under the hub's names."""

from __future__ import annotations

from collections.abc import Sequence

import transformers

from recordable.codecs.torch.translation import TRANSLATORS
from recordable.engine.codec import Decoder
from recordable.engine.upgrades import Upgrade, add_upgrader
from recordable.format.records import Tagged
from recordable.integrations.transformers import private
from recordable.integrations.transformers.upgrade.configs import upgrade_config
from recordable.integrations.transformers.upgrade.models import upgrade_models
from recordable.integrations.transformers.upgrade.restoring import translate
from recordable.integrations.transformers.upgrade.tokenizers import upgrade_tokenizer


def upgrade(nodes: Sequence[Tagged], decoder: Decoder) -> dict[int, Upgrade]:
    found = upgrade_models(nodes, decoder)
    for node in nodes:
        if each := upgrade_config(node, decoder) or upgrade_tokenizer(node, decoder):
            found[id(node)] = each
    return found


if not private.IS_RELEASE_4:  # No earlier version than its last is supported.
    add_upgrader("transformers", upgrade)
TRANSLATORS[transformers.PreTrainedModel] = translate
