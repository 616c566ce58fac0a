-- The operations of a Store, each a single step. It returns the store's format and the result as JSON.
-- Under the prefix are:
--   format                the number of this layout
--   writer:ID             the number of that process's last batch
--   usage:PERIOD          for each key's name, JSON of {model: counts}
--   limits:KEY            what is left of its two rates, as of `at`; and for each writer, "active until reserved"
--   notes                 values that are set once
--   merged:SOURCE:PERIOD  as usage:PERIOD, what has been taken from another ledger
local PREFIX, REMEMBERED_SECONDS, LEASE_SECONDS = "patchbay:", 400 * 86400, 5
local NOTES = PREFIX .. "notes"
local turn = cjson.decode(ARGV[1])

local format = redis.call("GET", PREFIX .. "format")
if format and format ~= tostring(turn.format) then
  return {format, ""}
elseif not format and turn.operation ~= "read" then
  redis.call("SET", PREFIX .. "format", turn.format)
end

local function models_in(hash, key)
  return cjson.decode(redis.call("HGET", PREFIX .. hash, key) or "{}")
end

local function add(period, key, model, counts)
  local models, sums = models_in("usage:" .. period, key), {}
  for place, count in ipairs(counts) do
    sums[place] = count + (models[model] and models[model][place] or 0)
  end
  models[model] = sums
  redis.call("HSET", PREFIX .. "usage:" .. period, key, cjson.encode(models))
end

local function spent(period, asked)
  local tokens = 0
  for _, key in ipairs({asked.key, unpack(asked.former_names)}) do
    for _, counts in pairs(models_in("usage:" .. period, key)) do
      tokens = tokens + counts[2] + counts[4]
    end
  end
  return tokens
end

local function restore(asked, period, known, hour)
  local missing = known > 0 and known - spent(period, asked) or 0
  if missing <= 0 then return 0 end
  for _, length in ipairs({7, 9, 10, 13}) do
    for _, key in ipairs({asked.key, ""}) do
      add(hour:sub(1, length), key, turn.unknown_model, {0, missing, 0, 0, 0, missing})
    end
  end
  return missing
end

local function standing(asked, restored, now)
  local name, held, elsewhere, reserved = PREFIX .. "limits:" .. asked.key, {}, 0, 0
  local fields = redis.call("HGETALL", name)
  for place = 1, #fields, 2 do
    local field, value = fields[place], fields[place + 1]
    local active, lease_ends, tokens = string.match(value, "(%d+) (%S+) ?(%d*)")
    if not active then
      held[field] = tonumber(value)
    elseif tonumber(lease_ends) < now or tonumber(lease_ends) > now + 2 * LEASE_SECONDS then
      -- One that ends too late is from before the clock was set back. A live gateway renews its own at once.
      redis.call("HDEL", name, field)
    elseif field ~= turn.writer then
      elsewhere, reserved = elsewhere + active, reserved + (tonumber(tokens) or 0)
    end
  end

  local minutes = math.max(0, now - (held.at or now)) / 60
  local function left(field, per_minute)
    return math.min(per_minute, (held[field] or per_minute) + minutes * per_minute)
  end
  local requests, tokens = left("requests", asked.requests_per_minute), left("tokens", asked.tokens_per_minute)
  tokens = tokens - asked.tokens_used
  local day, month = spent(turn.day, asked), spent(turn.month, asked)

  -- As many as Caller.enter will let in, given this answer.
  local entering = asked.entering
  local function at_most(limit, room)
    if limit > 0 then entering = math.max(0, math.min(entering, room)) end
  end
  at_most(asked.requests_per_minute, math.floor(requests))
  at_most(asked.concurrency, asked.concurrency - elsewhere - asked.active)
  at_most(asked.tokens_per_minute, tokens >= 1 and entering or 0)
  at_most(asked.tokens_per_day, day < asked.tokens_per_day and entering or 0)
  at_most(asked.tokens_per_month, month < asked.tokens_per_month and entering or 0)

  local lease = string.format("%d %f %.0f", asked.active + entering, now + LEASE_SECONDS, asked.reserved)
  redis.call("HSET", name, "at", now, turn.writer, lease)
  if asked.requests_per_minute > 0 then redis.call("HSET", name, "requests", requests - entering) end
  if asked.tokens_per_minute > 0 then redis.call("HSET", name, "tokens", tokens) end
  redis.call("EXPIRE", name, 86400)
  return cjson.encode({day, month, reserved, restored, requests, tokens, elsewhere})
end

local operations = {}

function operations.sync()
  -- Being a write, this also fails on a replica when there is nothing to add.
  redis.call("HSETNX", NOTES, "id", turn.new_id)
  local restored, standings = {}, {}
  for place, asked in ipairs(turn.questions) do
    restored[place] = restore(asked, turn.day, asked.known_day, turn.day .. "T00")
    restored[place] = restored[place] + restore(asked, turn.month, asked.known_month, turn.month .. "-01T00")
  end
  for _, batch in ipairs(turn.batches) do
    local writer = PREFIX .. "writer:" .. batch.writer
    if batch.number > tonumber(redis.call("GET", writer) or 0) then
      redis.call("SET", writer, batch.number, "EX", REMEMBERED_SECONDS)
      for _, row in ipairs(batch.rows) do add(unpack(row)) end
    end
  end
  local clock = redis.call("TIME")
  for place, asked in ipairs(turn.questions) do
    standings[place] = standing(asked, restored[place], clock[1] + clock[2] / 1e6)
  end
  local id = cjson.encode(redis.call("HGET", NOTES, "id"))
  return '{"store_id":' .. id .. ',"standings":[' .. table.concat(standings, ",") .. "]}"
end

function operations.read()
  local periods = {}
  for _, period in ipairs(turn.periods) do
    local hash, parts = PREFIX .. "usage:" .. period, {}
    local fields = #turn.keys == 0 and redis.call("HGETALL", hash) or {}
    for _, key in ipairs(turn.keys) do
      table.insert(fields, key)
      table.insert(fields, redis.call("HGET", hash, key) or "{}")
    end
    for place = 1, #fields, 2 do
      table.insert(parts, cjson.encode(fields[place]) .. ":" .. fields[place + 1])
    end
    table.insert(periods, "{" .. table.concat(parts, ",") .. "}")
  end
  return "[" .. table.concat(periods, ",") .. "]"
end

function operations.note()
  if turn.value then redis.call(turn.replace and "HSET" or "HSETNX", NOTES, turn.name, turn.value) end
  return cjson.encode(redis.call("HGET", NOTES, turn.name) or "")
end

function operations.identify()
  local source
  for _, writer in ipairs(turn.writers) do
    source = source or redis.call("HGET", NOTES, "source:" .. writer)
  end
  source = source or turn.writers[1]
  for _, writer in ipairs(turn.writers) do
    redis.call("HSETNX", NOTES, "source:" .. writer, source)
  end
  return cjson.encode(source)
end

function operations.merge()
  for _, each in ipairs(turn.rows) do
    local period, key, model, counts = unpack(each[1])
    local hash = "merged:" .. turn.source .. ":" .. period
    local taken, gained = models_in(hash, key), {}
    taken[model] = taken[model] or {}
    for place, count in ipairs(counts) do
      local before = taken[model][place] or 0
      gained[place] = math.max(0, count - before)
      taken[model][place] = before + gained[place]
    end
    add(period, each[2], model, gained)
    redis.call("HSET", PREFIX .. hash, key, cjson.encode(taken))
  end
  return "true"
end

return {tostring(turn.format), operations[turn.operation]()}
