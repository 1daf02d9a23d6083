"""`thunder.compile` with a recipe of the caller's."""

import pytest
import thunder
import torch
from thunder.recipes import BaseRecipe

from tests.support import randn
from thunder_ext import Plugin


@pytest.mark.nvfuser
def test_the_recipe_keeps_its_executors(capsys):
    recipe, x = BaseRecipe(), randn(4)
    names = recipe.executor_names
    compiled = thunder.compile(lambda x: x.sin() + 1, recipe=recipe, plugins=[Plugin()])
    torch.testing.assert_close(compiled(x), x.sin() + 1)
    assert recipe.executor_names is names
    assert names == ["nvfuser"]
    assert "nvFuser was specified" not in capsys.readouterr().out
    # Without the plugin it is Thunder's own matter.
    assert recipe.setup_executors() == [thunder.get_executor("nvfuser")]
