import torch
import torch.nn.functional as F

from densenet_efficient.app.evaluation import pictures
from densenet_efficient.app.training.metrics import Scores


def test_the_confusion_matrix_has_true_classes_as_rows():
    scores = Scores.of(F.one_hot(torch.tensor([0, 1, 1, 1]), 3), torch.tensor([0, 0, 0, 1]))
    axes = pictures.confusion_matrix(scores, ["a", "b", "c"]).axes[0]
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "1", (1, 0): "2", (1, 1): "1"}
    assert pictures.scores_picture(scores, ["$\\x$", "猫", "_c"], "$\\y$", "png")[1:4] == b"PNG"


def test_roc_curves_leave_out_a_finding_without_one():
    scores = Scores.of(torch.tensor([[1.0, 0], [0, 0]]), torch.tensor([[1, 1], [0, 1]]))
    axes = pictures.roc_curves(scores, ["a", "b"]).axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["1.000  a"]
    assert axes.lines[1].get_xydata().tolist() == [[0, 0], [0, 1], [1, 1]]
