extends Controller
## Shows its frames and their length. As in the plugin, `reset_after` resets it with no `done`.

var dies_at := -1
var has_typo := false
var _delta := 0.0


func _physics_process(delta: float) -> void:
	_delta = delta
	n_steps += 1
	done = done or n_steps == dies_at
	if needs_reset or n_steps == dies_at:
		n_steps = 0
	needs_reset = n_steps > reset_after


func get_obs() -> Dictionary:
	return {"obs": [n_steps, _delta]}


func set_action(action) -> void:
	if has_typo:
		print(action["trun"])
