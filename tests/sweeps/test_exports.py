"""A model of each family, exported and then loaded in a process that has none of its code."""

import pytest
from support.exported_models import check_in_a_new_process, gpt2, t5, unet, wav2vec2


@pytest.mark.parametrize("build", [wav2vec2, t5, unet, gpt2])
def test_it_runs_without_dynamo_or_its_code(tmp_path, build):
    check_in_a_new_process(tmp_path, [build])
