"""Progress bars."""

from branchwise.progress import progress


def test_a_bar_is_shown_only_if_there_is_work(capsys):
    with progress("grading", 0):
        pass
    assert not capsys.readouterr().err
    with progress("grading", 1) as advance:
        advance()
    assert "1/1" in capsys.readouterr().err
