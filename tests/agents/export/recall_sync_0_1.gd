extends Sync
## A Sync node for models with memory, written by Recall. Use it as your Sync node's script.
##
## It keeps each agent's memory between decisions and clears it when the agent is done. It also
## passes on action masks and camera images. Training and other models work as with the stock node.
##
## It needs the Godot RL Agents plugin from commit 585dec7 (May 2025) on. If Godot reports an error
## in this file, replace the project's addons/godot_rl_agents folder with the plugin's current one.

## By controller: its memory, and its last discrete actions as ones among zeros.
var _memories := {}
var _choices := {}
## By controller: the observation keys that it declares, which are those it was trained on.
var _observed_keys := {}


## Clears an agent's memory. Only needed where an episode ends without setting `done`.
func forget(agent: Node) -> void:
	_memories.erase(agent)
	_choices.erase(agent)


func _inference_process():
	if agents_inference.is_empty():
		return
	# Every agent observes before any acts, as in training.
	var observations: Array = _get_obs_from_agents(agents_inference)
	var actions := []
	for index in agents_inference.size():
		var space: Dictionary = _action_space_inference[index]
		actions.append(_decide(agents_inference[index], observations[index], space))
	_set_agent_actions(actions, agents_inference)
	_reset_agents_if_done(agents_inference)
	get_tree().set_pause(false)


func _decide(agent, observation: Dictionary, space: Dictionary) -> Dictionary:
	# As in training, the observation that comes with `done` is the first of a new episode.
	if agent.get_done():
		forget(agent)
	if not _observed_keys.has(agent):
		_observed_keys[agent] = agent.get_obs_space().keys()
	var inputs := {}
	for key in _observed_keys[agent]:
		inputs[key] = _numbers(observation[key])

	# The output holds the logits, two slots for each continuous value, and then the memory.
	var model: ONNXModel = agent.onnx_model
	var logit_count := _count(space, "discrete")
	var memory_start := logit_count + 2 * _count(space, "continuous")
	var memory_size := model.action_output_size - memory_start
	if memory_size > 0:
		inputs["recall_memory"] = _memories.get(agent, _filled(memory_size, 0.0))
	if memory_size > 0 and logit_count > 0:
		inputs["recall_masks"] = _masks(agent, logit_count)
		inputs["recall_choices"] = _choices.get(agent, _filled(logit_count, 0.0))

	var output: Array = model.run_inference(inputs, 1)["output"]
	var action: Dictionary = _extract_action_dict(output, space, model.action_means_only)
	if memory_size > 0:
		_memories[agent] = output.slice(memory_start)
		_choices[agent] = _one_hot(action, space)
	return action


func _masks(agent, size: int) -> Array:
	if agent.has_method("action_masks"):
		return _numbers(agent.action_masks())
	var info: Dictionary = agent.get_info()
	return _numbers(info.get("action_mask", info.get("action_masks", _filled(size, 1.0))))


func _one_hot(action: Dictionary, space: Dictionary) -> Array:
	var flags := []
	for key in space:
		if space[key]["action_type"] == "discrete":
			for choice in int(space[key]["size"]):
				flags.append(1.0 if choice == action[key] else 0.0)
	return flags


func _count(space: Dictionary, action_type: String) -> int:
	var total := 0
	for key in space:
		if space[key]["action_type"] == action_type:
			total += int(space[key]["size"])
	return total


## A number, nested arrays or an image in hexadecimal, as the flat array that the plugin takes.
func _numbers(value) -> Array:
	if value is String:
		return Array(value.hex_decode())
	if value is float or value is int or value is bool:
		return [float(value)]
	var flat := []
	for item in value:
		flat.append_array(_numbers(item))
	return flat


func _filled(size: int, value: float) -> Array:
	var values := []
	values.resize(size)
	values.fill(value)
	return values
