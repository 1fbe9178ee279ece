extends Controller
## Shows recorded steps, and prints each action. It ends its episodes inside `set_action`.

var steps := []
var _index := 0


func get_obs() -> Dictionary:
	return steps[_index]["obs"]


func get_info() -> Dictionary:
	return {"action_mask": steps[_index]["masks"]} if steps[_index].has("masks") else {}


func set_action(action) -> void:
	print("ACTION ", JSON.stringify([steps[_index]["agent"], action], "", false))
	done = steps[_index]["ends"]
	_index += 1
	if _index == steps.size():
		_index = 0
		get_tree().quit()
