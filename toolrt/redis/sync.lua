-- Applies one worker's changes to some records of one shard, and reads each record back.
-- It checks the conditions that it is given, and knows no policy.
--
-- A record is a sorted set. An entry is JSON that begins with its worker's id, scored by its
-- ticket. A lease is a worker's id, scored by minus its expiry, so leases sort before entries.
-- _batch.py says what the fields of a change mean. Keys are given as indexes into KEYS.

local batch = cjson.decode(ARGV[1])
local me = batch.worker
local CLOCK, SEQUENCE = KEYS[1], KEYS[2]
local DAY = '86400000'
local NONE = {}

local function whole(number)
  return string.format('%.0f', number)
end

-- A batch that was given up on may still arrive, and must not undo a later one.
local applied = redis.call('SET', SEQUENCE, whole(batch.sequence), 'PX', DAY, 'GET')
if applied and tonumber(applied) >= batch.sequence then
  redis.call('SET', SEQUENCE, applied, 'KEEPTTL')
  return redis.error_reply('STALE this batch has been applied or overtaken')
end

local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)

-- Tickets follow the clock, so they rise across a restart; the counter covers a step backwards.
local ticket
local function next_ticket()
  ticket = (ticket or math.max(micros, tonumber(redis.call('GET', CLOCK) or 0))) + 1
  return whole(ticket)
end

local function worker_of(entry)
  return string.match(entry, '^{"worker":"(%x+)"')
end

local function live_leases(key)
  local leases, flat = {}, redis.call('ZRANGE', key, '-inf', '0', 'BYSCORE', 'WITHSCORES')
  for i = 1, #flat, 2 do
    if -flat[i + 1] > now then
      leases[flat[i]] = -flat[i + 1]
    else
      redis.call('ZREM', key, flat[i])
    end
  end
  return leases, #flat > 0
end

-- Gives entries and tickets in turn, and drops those on the way whose worker has no lease.
local function live_entries(key, leases, limit)
  while true do
    local flat = redis.call('ZRANGE', key, '(0', '+inf', 'BYSCORE', 'LIMIT', '0', limit, 'WITHSCORES')
    local clean = true
    for i = 1, #flat, 2 do
      if not leases[worker_of(flat[i])] then
        redis.call('ZREM', key, flat[i])
        clean = false
      end
    end
    if clean then
      return flat
    end
  end
end

local function unchanged(entries, version)
  return not version or #entries == 0 or tonumber(entries[#entries]) <= tonumber(version)
end

local alone = {}

local function apply(index, change)
  local key, out = KEYS[change.key], {}
  local leases, exists = live_leases(key)
  local stay = change.keep
  local wrote, freed = false, false

  alone[index] = true
  for worker in pairs(leases) do
    alone[index] = alone[index] and worker == me
  end
  if alone[index] and not stay then -- The last one out needs no care.
    if exists then
      redis.call('DEL', key)
    end
    leases, exists = NONE, false
    change.anchor, change.remove, change.put, change.leave = nil, nil, nil, nil
  end

  if change.anchor then
    out.lost = not leases[me] or redis.call('ZCOUNT', key, change.anchor, change.anchor) == 0
    alone[index] = alone[index] and not out.lost -- Nothing is added here, so nothing may rely on it.
  end
  for _, entry in ipairs(change.remove or NONE) do
    freed = redis.call('ZREM', key, entry) == 1 or freed
  end
  if change.put and not out.lost then
    leases[me], exists, wrote = now + batch.lease, true, true
    for _, put in ipairs(change.put) do
      redis.call('ZADD', key, put[1], put[2])
    end
  end
  for _, set in ipairs(change.set or NONE) do
    redis.call('SET', KEYS[set[1]], set[2], 'PX', set[3])
    wrote = true
  end

  local worth_reading = exists and not (change.shared and alone[index])
  local entries = worth_reading and live_entries(key, leases, change.limit or '-1') or NONE
  if change.leave then
    out.left = unchanged(entries, change.leave_if)
    if out.left then
      for _, entry in ipairs(change.leave) do
        freed = redis.call('ZREM', key, entry) == 1 or freed
      end
    else
      stay = true
    end
  end
  if #entries > 0 then
    out.entries = entries
  end

  if change.get then
    out.values = {}
    for i, slot in ipairs(change.get) do
      out.values[i] = redis.call('GET', KEYS[slot])
    end
  end
  if change.add and not out.lost then
    local allowed = unchanged(entries, change.add_if)
    for _, position in ipairs(change.absent or NONE) do
      allowed = allowed and not out.values[position]
    end
    for _, earlier in ipairs(change.alone or NONE) do
      allowed = allowed and alone[earlier]
    end
    if allowed then
      out.tickets, stay, wrote = {}, true, true
      for i, entry in ipairs(change.add) do
        out.tickets[i] = next_ticket()
        if redis.call('ZADD', key, 'NX', out.tickets[i], entry) == 0 then
          out.tickets[i] = redis.call('ZSCORE', key, entry)
        end
      end
    end
  end

  -- A loss renews nothing, so that a retry finds it again.
  if stay and not out.lost then
    local last = now + batch.lease
    for _, expiry in pairs(leases) do
      last = math.max(last, expiry)
    end
    redis.call('ZADD', key, whole(-now - batch.lease), me)
    redis.call('PEXPIREAT', key, whole(last))
  elseif leases[me] and not out.lost then
    redis.call('ZREM', key, me)
  end

  -- Where only the head is read, only its worker can have anything to do.
  local head = freed and entries[1] and worker_of(entries[1])
  for worker, expiry in pairs(leases) do
    if worker ~= me then
      out.expiry = math.min(out.expiry or math.huge, expiry - now)
      if worker == head or (not change.limit and (wrote or freed)) then
        redis.pcall('PUBLISH', batch.channel .. worker, key) -- An ACL may forbid it.
      end
    end
  end
  return out
end

local readings = {}
for index, change in ipairs(batch.changes) do
  readings[index] = apply(index, change)
end
if ticket then
  redis.call('SET', CLOCK, whole(ticket), 'PX', DAY)
end
return cjson.encode(readings)
