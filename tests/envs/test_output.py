from recall_rl.envs.output import KEPT_LINES, GameLog, GameOutput


def test_the_log_and_the_quote_keep_the_end(tmp_path):
    output = GameOutput(log := GameLog("godot"), 7)
    log.keep_in(tmp_path / "game.log")
    for number in range(3 * KEPT_LINES):
        output.add(f"\x1b[31m{'x' * 90} {number}\n".encode())
    lines = (tmp_path / "game.log").read_text().splitlines()
    assert KEPT_LINES <= len(lines) <= 2 * KEPT_LINES
    assert lines[-1] == f"[7] {'x' * 90} {3 * KEPT_LINES - 1}"
    assert output.quote().endswith(str(3 * KEPT_LINES - 1))
    assert len(output.quote()) < 1000
