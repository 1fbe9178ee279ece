"""What ML-Agents' C# package does in a game, as far as a trainer can tell: the Academy's step, agents and groups."""

import io
import itertools
import random
import struct
import uuid
from types import SimpleNamespace

import grpc
import numpy as np
from PIL import Image

from recall_rl.envs.unity.messages import Message

ENGINE, PARAMETERS = "e951342c-4f7e-11ea-b238-784f4387d1f7", "534c891e-810f-11ea-a9d0-822485860400"
STATISTICS = "a1d8f7b7-cec8-50f9-b78b-d3e165a78520"


class Academy:
    """`brain` decides for the agents: a `Trainer`, or a model."""

    def __init__(self, brain):
        self.brain, self.agents, self.on_reset, self.on_step = brain, [], [], []
        self.parameters, self.settings, self.outbox = {}, {}, b""
        self.seed = self.steps = 0
        self.ids, self.group_ids = itertools.count(), itertools.count(1)
        self._has_reset = False

    def parameter(self, name, default):
        return self.parameters[name]() if name in self.parameters else default

    def post(self, channel, body):
        self.outbox += uuid.UUID(channel).bytes_le + struct.pack("<i", len(body)) + body

    def record(self, name, value, summing=0):
        self.post(STATISTICS, struct.pack("<i", len(name)) + name.encode() + struct.pack("<fi", value, summing))

    def reset(self):
        """No agent is told that it is done, and none loses the reward that it has collected."""
        self.steps, self._has_reset = 0, True
        for listener in self.on_reset:
            listener()
        for agent in list(self.agents):
            agent.restart()

    def step(self):
        if not self._has_reset:
            self.reset()
        for agent in self.agents:  # its Decision Requester
            agent.wants_decision |= self.steps % agent.period == agent.offset
            agent.wants_action = agent.wants_decision
            agent.age += 1
        self.steps += 1
        for agent in self.agents:
            agent.send_state()
        actions = self.brain.decide(self)
        for agent in list(self.agents):
            agent.take(actions.get(agent.id))
        for listener in self.on_step:  # the scene's own FixedUpdate
            listener()


class Agent:
    behaviour, team, continuous, branches = "", 0, 0, ()
    period, offset, max_step = 1, 0, 0

    def __init__(self, academy):
        self.academy, self.group, self.is_enabled = academy, None, False
        self.reward = self.group_reward = self.age = 0
        self.is_done = self.wants_decision = self.wants_action = False

    def begin(self):
        """OnEpisodeBegin."""

    def observe(self):
        """Each sensor's array by its name. Bytes are a picture, [channels, height, width]."""

    def forbidden(self):
        return []

    def act(self, values, choices):
        """OnActionReceived."""

    def enable(self, group=None):
        if not self.is_enabled:
            self.id, self.is_enabled = next(self.academy.ids), True
            self.academy.agents.append(self)
        self.group = group
        if group is not None and self not in group.members:
            group.members.append(self)

    def disable(self):
        self.academy.agents.remove(self)
        self._notify_done(interrupted=False)
        if self.group is not None:
            self.group.members.remove(self)
        self.group, self.is_enabled = None, False

    def end_episode(self, interrupted=False):
        self._notify_done(interrupted)
        self.restart()

    def restart(self):
        self.age = 0
        self.begin()

    def send_state(self):
        if self.wants_decision:
            self._put(done=False, interrupted=False)
            self.wants_decision = False

    def take(self, action):
        if self.wants_action:
            self.wants_action = False
            self.act(*action or ([0.0] * self.continuous, [0] * len(self.branches)))
        if self.is_enabled and 0 < self.max_step <= self.age:
            self.end_episode(interrupted=True)

    def _notify_done(self, interrupted):
        if not self.is_done:
            self._put(True, interrupted)
            self.wants_action = self.wants_decision = False

    def _put(self, done, interrupted):
        sensors = dict(sorted(self.observe().items()))
        state = SimpleNamespace(done=done, interrupted=interrupted, sensors=sensors, forbidden=self.forbidden())
        self.academy.brain.put(self, state)
        self.is_done, self.reward, self.group_reward = done, 0, 0


class Group:
    def __init__(self, academy):
        self.id, self.members = next(academy.group_ids), []

    def pay(self, reward):
        for member in self.members:
            member.group_reward += reward

    def end(self, interrupted=False):
        for member in list(self.members):
            member.end_episode(interrupted)


class Trainer:
    """The RpcCommunicator: a client that calls the trainer whenever some agent has something to say."""

    def __init__(self, port, version):
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        method = "/communicator_objects.UnityToExternalProto/Exchange"
        self._call = channel.unary_unary(method, Message.SerializeToString, Message.FromString)
        self._version, self._described, self._queue, self.exchanges = version, set(), {}, 0

    def connect(self, academy, waits):
        greeting = {"name": "StandIn", "version": self._version, "package": "3.0.0", "features": {"base": True}}
        theirs = self._exchange(Message(output={"greeting": greeting}), waits).greeting
        academy.seed, academy.settings["areas"] = theirs.seed, theirs.areas
        self._obey(academy, self._exchange(Message()).step)

    def say_goodbye(self):
        self._call(Message(header={"status": 400}))

    def put(self, agent, state):
        message = {"id": agent.id, "reward": agent.reward, "done": state.done, "interrupted": state.interrupted}
        message |= {"group": agent.group.id if agent.group else 0, "group_reward": agent.group_reward}
        message |= {"forbidden": bytes(state.forbidden), "sensors": [_sensor(*item) for item in state.sensors.items()]}
        self._queue.setdefault(f"{agent.behaviour}?team={agent.team}", []).append((agent, message))

    def decide(self, academy):
        if not any(self._queue.values()):
            return {}
        message, queue, self._queue = Message(), self._queue, {name: [] for name in self._queue}
        for name, entries in queue.items():
            message.output.step.behaviours.add(name=name, agents={"items": [one for _, one in entries]})
            if entries and name not in self._described:
                self._described.add(name)
                first = entries[0][0]
                sizes = {
                    "continuous": first.continuous,
                    "branch_count": len(first.branches),
                    "branches": first.branches,
                }
                message.output.greeting.behaviours.add(name=name, actions=sizes)
        message.output.step.side_channel, academy.outbox = academy.outbox, b""
        step = self._exchange(message).step
        self._obey(academy, step)
        actions = {}
        for entry in () if step.command == 1 else step.behaviours:
            ids = [one["id"] for _, one in queue[entry.name] if not one["done"]]
            for agent_id, action in zip(ids, entry.actions.items, strict=True):
                actions[agent_id] = list(action.continuous), list(action.discrete)
        return actions

    def _exchange(self, message, waits=False):
        message.header.status, self.exchanges = 200, self.exchanges + 1
        try:
            answer = self._call(message, wait_for_ready=waits)
        except grpc.RpcError:
            raise SystemExit from None
        if answer.header.status != 200:
            raise SystemExit
        return answer.input

    def _obey(self, academy, step):
        data = io.BytesIO(step.side_channel)
        while head := data.read(20):
            channel, body = str(uuid.UUID(bytes_le=head[:16])), data.read(struct.unpack("<i", head[16:])[0])
            if channel == ENGINE:
                kind = struct.unpack_from("<i", body)[0]
                name = ("resolution", "quality", "time_scale", "target_rate", "capture_rate")[kind]
                academy.settings[name] = list(struct.unpack({0: "<2i", 2: "<f"}.get(kind, "<i"), body[4:]))
            elif channel == PARAMETERS:
                size = struct.unpack_from("<i", body)[0]
                name = body[4 : 4 + size].decode()
                academy.parameters[name], academy.settings[name] = _parameter(body[4 + size :])
        if step.command == 1:
            academy.reset()


def _parameter(body):
    """What draws its values, and what it was told."""
    if struct.unpack_from("<i", body)[0] == 0:
        (value,) = struct.unpack("<f", body[4:])
        return lambda: value, [value]
    seed, kind = struct.unpack_from("<2i", body, 4)
    rng, floats = random.Random(seed), np.frombuffer(body[16 if kind == 2 else 12 :], "<f4").tolist()
    if kind == 1:
        return lambda: rng.gauss(*floats), [kind, *floats]
    intervals = list(zip(floats[::2], floats[1::2], strict=True))
    widths = [high - low + 1e-9 for low, high in intervals]
    return lambda: rng.uniform(*rng.choices(intervals, widths)[0]), [kind, *floats]


def _sensor(name, array):
    array = np.asarray(array)
    if array.dtype != np.uint8:
        return {"name": name, "shape": array.shape, "floats": {"data": array.astype("<f4").tobytes()}}
    # Grey fills all three channels of its PNG. Otherwise each PNG holds three, and the last is padded.
    count = len(array)
    mapping = [0, 0, 0] if count == 1 else [*range(count), *[-1] * (-count % 3)]
    planes = np.stack([array[channel] * (channel >= 0) for channel in mapping], axis=-1)
    data = io.BytesIO()
    for first in range(0, len(mapping), 3):
        one = io.BytesIO()
        Image.fromarray(planes[..., first : first + 3]).save(one, "PNG")
        data.write(one.getvalue())
    return {"name": name, "shape": array.shape, "compression": 1, "png": data.getvalue(), "mapping": mapping}
