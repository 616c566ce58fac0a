-- Runs one operation of the Store protocol (store.py) atomically. Returns the store's format and the result as JSON.
-- Keys, each under the prefix:
--   format                the version of this layout
--   writer:ID             the number of that process's last batch
--   usage:PERIOD          for each key's name, JSON of {model: counts}
--   limits:KEY            the levels of its two token buckets as of `at`, and each writer's lease: "ACTIVE EXPIRY RESERVED"
--   notes                 metadata, such as the store's id
--   merged:SOURCE:PERIOD  like usage:PERIOD: the counts already merged from another ledger
local PREFIX, WRITER_TTL_SECONDS, LEASE_SECONDS = "patchbay:", 400 * 86400, 5
local NOTES = PREFIX .. "notes"
local request = cjson.decode(ARGV[1])

local format = redis.call("GET", PREFIX .. "format")
if format and format ~= tostring(request.format) then
  return {format, ""}
elseif not format and request.operation ~= "read" then
  redis.call("SET", PREFIX .. "format", request.format)
end

local function models_in(hash, key)
  return cjson.decode(redis.call("HGET", PREFIX .. hash, key) or "{}")
end

local function add(period, key, model, counts)
  local models, sums = models_in("usage:" .. period, key), {}
  for index, count in ipairs(counts) do
    sums[index] = count + (models[model] and models[model][index] or 0)
  end
  models[model] = sums
  redis.call("HSET", PREFIX .. "usage:" .. period, key, cjson.encode(models))
end

local function spent(period, query)
  local tokens = 0
  for _, key in ipairs({query.key, unpack(query.former_names)}) do
    for _, counts in pairs(models_in("usage:" .. period, key)) do
      tokens = tokens + counts[2] + counts[4]
    end
  end
  return tokens
end

-- Writes back the tokens that the gateway knows were spent and the store lacks. Returns how many.
local function restore(query, period, known, hour)
  local missing = known > 0 and known - spent(period, query) or 0
  if missing <= 0 then return 0 end
  for _, length in ipairs({7, 9, 10, 13}) do
    for _, key in ipairs({query.key, ""}) do
      add(hour:sub(1, length), key, request.unknown_model, {0, missing, 0, 0, 0, missing})
    end
  end
  return missing
end

-- Updates the key's token buckets and this writer's lease. Returns a LimitState as JSON.
local function limit_state(query, restored, now)
  local name, buckets, elsewhere, reserved = PREFIX .. "limits:" .. query.key, {}, 0, 0
  local fields = redis.call("HGETALL", name)
  for index = 1, #fields, 2 do
    local field, value = fields[index], fields[index + 1]
    local active, lease_ends, tokens = string.match(value, "(%d+) (%S+) ?(%d*)")
    if not active then
      buckets[field] = tonumber(value)
    elseif tonumber(lease_ends) < now or tonumber(lease_ends) > now + 2 * LEASE_SECONDS then
      -- A lease that expires too late predates a backward clock step. A live gateway renews its own at once.
      redis.call("HDEL", name, field)
    elseif field ~= request.writer then
      elsewhere, reserved = elsewhere + active, reserved + (tonumber(tokens) or 0)
    end
  end

  local minutes = math.max(0, now - (buckets.at or now)) / 60
  local function left(field, per_minute)
    return math.min(per_minute, (buckets[field] or per_minute) + minutes * per_minute)
  end
  local requests, tokens = left("requests", query.requests_per_minute), left("tokens", query.tokens_per_minute)
  tokens = tokens - query.tokens_used
  local day, month = spent(request.day, query), spent(request.month, query)

  -- The number of requests that Caller.admit will admit, given this result.
  local entering = query.entering
  local function cap_entering(limit, available)
    if limit > 0 then entering = math.max(0, math.min(entering, available)) end
  end
  cap_entering(query.requests_per_minute, math.floor(requests))
  cap_entering(query.concurrency, query.concurrency - elsewhere - query.active)
  cap_entering(query.tokens_per_minute, tokens >= 1 and entering or 0)
  cap_entering(query.tokens_per_day, day < query.tokens_per_day and entering or 0)
  cap_entering(query.tokens_per_month, month < query.tokens_per_month and entering or 0)

  local lease = string.format("%d %f %.0f", query.active + entering, now + LEASE_SECONDS, query.reserved)
  redis.call("HSET", name, "at", now, request.writer, lease)
  if query.requests_per_minute > 0 then redis.call("HSET", name, "requests", requests - entering) end
  if query.tokens_per_minute > 0 then redis.call("HSET", name, "tokens", tokens) end
  redis.call("EXPIRE", name, 86400)
  return cjson.encode({day, month, reserved, restored, requests, tokens, elsewhere})
end

local operations = {}

function operations.sync()
  -- Being a write, this also fails on a replica when there is nothing to add.
  redis.call("HSETNX", NOTES, "id", request.new_id)
  local restored, states = {}, {}
  for index, query in ipairs(request.queries) do
    restored[index] = restore(query, request.day, query.known_day, request.day .. "T00")
    restored[index] = restored[index] + restore(query, request.month, query.known_month, request.month .. "-01T00")
  end
  for _, batch in ipairs(request.batches) do
    local writer = PREFIX .. "writer:" .. batch.writer
    if batch.number > tonumber(redis.call("GET", writer) or 0) then
      redis.call("SET", writer, batch.number, "EX", WRITER_TTL_SECONDS)
      for _, row in ipairs(batch.rows) do add(unpack(row)) end
    end
  end
  local clock = redis.call("TIME")
  for index, query in ipairs(request.queries) do
    states[index] = limit_state(query, restored[index], clock[1] + clock[2] / 1e6)
  end
  local id = cjson.encode(redis.call("HGET", NOTES, "id"))
  return '{"store_id":' .. id .. ',"states":[' .. table.concat(states, ",") .. "]}"
end

function operations.read()
  local periods = {}
  for _, period in ipairs(request.periods) do
    local hash, parts = PREFIX .. "usage:" .. period, {}
    local fields = #request.keys == 0 and redis.call("HGETALL", hash) or {}
    for _, key in ipairs(request.keys) do
      table.insert(fields, key)
      table.insert(fields, redis.call("HGET", hash, key) or "{}")
    end
    for index = 1, #fields, 2 do
      table.insert(parts, cjson.encode(fields[index]) .. ":" .. fields[index + 1])
    end
    table.insert(periods, "{" .. table.concat(parts, ",") .. "}")
  end
  return "[" .. table.concat(periods, ",") .. "]"
end

function operations.note()
  if request.value then redis.call(request.replace and "HSET" or "HSETNX", NOTES, request.name, request.value) end
  return cjson.encode(redis.call("HGET", NOTES, request.name) or "")
end

function operations.identify()
  local source
  for _, writer in ipairs(request.writers) do
    source = source or redis.call("HGET", NOTES, "source:" .. writer)
  end
  source = source or request.writers[1]
  for _, writer in ipairs(request.writers) do
    redis.call("HSETNX", NOTES, "source:" .. writer, source)
  end
  return cjson.encode(source)
end

function operations.merge()
  for _, each in ipairs(request.rows) do
    local period, key, model, counts = unpack(each[1])
    local hash = "merged:" .. request.source .. ":" .. period
    local merged, gained = models_in(hash, key), {}
    merged[model] = merged[model] or {}
    for index, count in ipairs(counts) do
      local before = merged[model][index] or 0
      gained[index] = math.max(0, count - before)
      merged[model][index] = before + gained[index]
    end
    add(period, each[2], model, gained)
    redis.call("HSET", PREFIX .. hash, key, cjson.encode(merged))
  end
  return "true"
end

return {tostring(request.format), operations[request.operation]()}
