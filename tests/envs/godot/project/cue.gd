extends Controller
## The first of four observations shows a turn and a push, and the last action must repeat them.
## A perfect return is 1, and the best mean without memory is 5/12.

var _steps := 0
var _turn := randi() % 3
var _push := randi() % 2 - 0.5


func _init() -> void:
	observation_space = {"obs": {"size": [5], "space": "box"}}
	action_space = {
		"turn": {"size": 3, "action_type": "discrete"},
		"push": {"size": 1, "action_type": "continuous"},
	}


func get_obs() -> Dictionary:
	var cue := [int(_turn == 0), int(_turn == 1), int(_turn == 2), 2 * _push]
	return {"obs": (cue if _steps == 0 else [0, 0, 0, 0]) + [int(_steps == 3)]}


func set_action(action) -> void:
	_steps = (_steps + 1) % 4
	if _steps == 0:
		reward = (int(action["turn"] == _turn) + maxf(0, 1 - absf(action["push"][0] - _push))) / 2
		print("RETURN ", reward)
		done = true
		_turn = randi() % 3
		_push = randi() % 2 - 0.5
