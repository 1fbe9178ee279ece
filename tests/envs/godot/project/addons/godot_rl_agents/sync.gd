extends Node
## Stands in for the Godot RL Agents plugin's node: its protocol, and the members that recall_sync.gd
## relies on. Without .NET no ONNX file can run here, so --onnx_port=N has a test run it instead.

var action_repeat := 1
var deterministic_inference := true
var connected := false
var agents_training := []
var agents_inference := []

var _options := {}
var _peer := StreamPeerTCP.new()
var _frame := 0
var _owed := ""  # the type of the next reply


class RemoteModel:
	var sync
	var action_output_size: int
	var action_means_only: bool

	func run_inference(inputs: Dictionary, state_ins: int) -> Dictionary:
		sync._peer.put_string(JSON.stringify(inputs.merged({"state_ins": state_ins})))
		return sync._receive()


func _ready() -> void:
	for argument in OS.get_cmdline_args():
		_options[argument.get_slice("=", 0)] = argument.get_slice("=", 1).to_int()
	action_repeat = _options.get("--action_repeat", 1)
	deterministic_inference = not _options.has("--sample")
	var agents := get_tree().get_nodes_in_group("AGENT")
	(agents_inference if _options.has("--onnx_port") else agents_training).assign(agents)
	connected = _options.has("--port")
	if connected:
		_connect(_options["--port"])
		_receive()  # the handshake
		_receive()  # the request for what follows
		var message := {"type": "env_info", "n_agents": agents.size()}
		message["observation_space"] = agents[0].get_obs_space()
		message["action_space"] = agents[0].get_action_space()
		_send_dict_as_json_message(message)
	_initialize_inference_agents()


func _initialize_inference_agents():
	if agents_inference.is_empty():
		return
	_connect(_options["--onnx_port"])
	var model := RemoteModel.new()
	var facts := _receive()
	model.sync = self
	model.action_output_size = facts["size"]
	model.action_means_only = facts["means_only"]
	for agent in agents_inference:
		agent.onnx_model = model


func _physics_process(_delta):
	if _frame % action_repeat == 0:
		if connected:
			_train()
		_inference_process()
	_frame += 1


func _train() -> void:
	if _owed:
		var message := {"type": _owed, "obs": _get_obs_from_agents(agents_training)}
		message["reward"] = agents_training.map(func(agent): return agent.reward)
		message["done"] = agents_training.map(func(agent): return agent.get_done())
		for agent in agents_training:
			agent.set_done_false()
			agent.reward = 0.0
		_send_dict_as_json_message(message)
	var request := _receive()
	while request.get("type") == "call":
		var returns := agents_training.map(func(agent): return agent.call(request["method"]))
		_send_dict_as_json_message({"type": "call", "returns": returns})
		request = _receive()
	_owed = "step" if request.get("type") == "action" else "reset"
	if request.get("type") == "action":
		_set_agent_actions(request["action"], agents_training)
	elif request.get("type") == "reset":
		for agent in agents_training:
			agent.needs_reset = true
	else:
		get_tree().quit()


func _inference_process():
	pass


## Takes the likeliest choices, or with --sample the least likely, which a test can foresee.
func _extract_action_dict(output: Array, space: Dictionary, means_only: bool):
	var action := {}
	for key in space:
		var own := output.slice(0, space[key]["size"])
		var is_discrete: bool = space[key]["action_type"] == "discrete"
		var chosen = own.max() if deterministic_inference else own.min()
		action[key] = own.find(chosen) if is_discrete else own
		output = output.slice(own.size() * (1 if is_discrete or means_only else 2))
	return action


func _get_obs_from_agents(agents: Array):
	return agents.map(func(agent): return agent.get_obs())


func _set_agent_actions(actions, agents: Array):
	for index in agents.size():
		agents[index].set_action(actions[index])


func _set_heuristic(_heuristic, _agents: Array):
	pass


func _send_dict_as_json_message(message):
	_peer.put_string(JSON.stringify(message, "", false))


func _connect(port: int) -> void:
	_peer.connect_to_host("127.0.0.1", port)
	while _peer.get_status() == StreamPeerTCP.STATUS_CONNECTING:
		_peer.poll()
	_peer.set_no_delay(true)


## Waits for the next message. It is empty if the other end has gone.
func _receive() -> Dictionary:
	var text := _peer.get_string()
	return JSON.parse_string(text) if text else {}
