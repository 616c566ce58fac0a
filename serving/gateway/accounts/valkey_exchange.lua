-- One gateway's turn, as a single step: see Store.exchange. Under the prefix are:
--   format         the number of this layout
--   writer:ID      the number of that process's last batch
--   usage:PERIOD   for each key's name, JSON of {model: counts}
--   limits:KEY     what is left of its two rates, as of `at`; and for each writer, "active until reserved"
local PREFIX, REMEMBERED_SECONDS, LEASE_SECONDS = "patchbay:", 400 * 86400, 5
local turn = cjson.decode(ARGV[1])

local format = redis.call("GET", PREFIX .. "format")
if not format then
  redis.call("SET", PREFIX .. "format", turn.format)
elseif format ~= tostring(turn.format) then
  return format
end

local function models_of(period, key)
  return cjson.decode(redis.call("HGET", PREFIX .. "usage:" .. period, key) or "{}")
end

for _, batch in ipairs(turn.batches) do
  local writer = PREFIX .. "writer:" .. batch.writer
  if batch.number > tonumber(redis.call("GET", writer) or 0) then
    redis.call("SET", writer, batch.number, "EX", REMEMBERED_SECONDS)
    for _, row in ipairs(batch.rows) do
      local period, key, model, counts = unpack(row)
      local models = models_of(period, key)
      for place, count in ipairs(models[model] or {}) do
        counts[place] = counts[place] + count
      end
      models[model] = counts
      redis.call("HSET", PREFIX .. "usage:" .. period, key, cjson.encode(models))
    end
  end
end

local clock = redis.call("TIME")
local now = clock[1] + clock[2] / 1e6

local function spent(period, key)
  local tokens = 0
  for _, counts in pairs(models_of(period, key)) do
    tokens = tokens + counts[2] + counts[4]
  end
  return tokens
end

local function answer(asked)
  local name, held, elsewhere, reserved = PREFIX .. "limits:" .. asked.key, {}, 0, 0
  local fields = redis.call("HGETALL", name)
  for place = 1, #fields, 2 do
    local field, value = fields[place], fields[place + 1]
    local active, lease_ends, tokens = string.match(value, "(%d+) (%S+) ?(%d*)")
    if not active then
      held[field] = tonumber(value)
    elseif tonumber(lease_ends) < now then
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
  local day, month = spent(turn.day, asked.key), spent(turn.month, asked.key)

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
  return cjson.encode({day, month, requests, tokens, elsewhere, reserved})
end

local standings = {}
for place, asked in ipairs(turn.questions) do
  standings[place] = answer(asked)
end
return standings
