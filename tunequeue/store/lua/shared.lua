-- A study's samplers and pruners, and the lock under which each is used. An object is named by the digest of the state
-- that it began with, so the same script goes on where its sampler has got to, and another script has its own.

-- An attempt's hold ends with the attempt. These limits are for a holder that hangs, or is no attempt.
local ATTEMPT_HOLD, OTHER_HOLD = 600, 60
local PICK_UP = 2  -- for a waiter that is handed the lock, and may have died
-- A far holder keeps all others waiting for its round trips. So it lets near ones go first, for this many of them.
local TRIPS_YIELDED, MOST_YIELDED = 100, 10
local UNUSED_KEPT = 8

local function shared_key(study, what, origin) return study_key(study, what .. ':' .. origin) end

local function delete_shared(study, what, origin)
  call('DEL', shared_key(study, what, origin), shared_key(study, what, origin) .. ':queue')
  call('ZREM', study_key(study, what .. 's'), origin)
end

-- An attempt uses its run's object, a script the one that it names, and anyone else the one last offered.
local function origin_for(args)
  local attempt = args.attempt and peek(KEY.attempts, args.attempt)
  local run = attempt and peek(KEY.runs, attempt.run)
  return run and run[args.what] or args.origin or call('ZRANGE', study_key(args.study, args.what .. 's'), -1, -1)[1] or ''
end

-- Stores an object, unless the study has it. With `run`, that run uses it from now on.
function ops.offer_shared(args, raw)
  if not about(args.study, 'name') then return refused('no_study') end
  local key, origins, in_use = shared_key(args.study, args.what, args.origin), study_key(args.study, args.what .. 's'), {}
  call('HSETNX', key, 'state', raw[1])
  call('HSET', key, 'version', args.version, 'code_id', args.code_id, 'code', raw[2])
  call('ZADD', origins, string.format('%.6f', real_time()), args.origin)
  for _, run in ipairs(where(KEY.runs, 'study', args.study)) do
    if run.id == args.run then run[args.what] = args.origin end
    in_use[run[args.what] or ''] = true
  end
  for _, origin in ipairs(call('ZRANGE', origins, 0, -UNUSED_KEPT - 1)) do
    if not in_use[origin] then delete_shared(args.study, args.what, origin) end
  end
  return {}
end

local function is_live(attempt_id)
  local attempt = peek(KEY.attempts, attempt_id)
  return attempt and not attempt.revoked
end

local function waiter(args) return args.holder .. ':' .. (args.attempt or '') end

-- Reads the object. With a `holder` it takes the lock too, or else joins the queue and is told where to wait.
function ops.acquire_shared(args)
  if not about(args.study, 'name') then return refused('no_study') end
  local origin = origin_for(args)
  local key = shared_key(args.study, args.what, origin)
  local held = call('HMGET', key, 'holder', 'expires', 'attempt', 'version', 'code_id')
  local holder, expires, attempt, version, code_id = held[1], held[2], held[3], held[4], held[5]
  if not version then return refused('absent') end
  if args.holder then
    if args.attempt and not is_live(args.attempt) then return refused('fenced') end
    -- An attempt meets a hold of its own if Redis has lost the write that ended it.
    local own = holder == args.holder or attempt == args.attempt
    if holder and not own and tonumber(expires) > real_time() and (attempt == '' or is_live(attempt)) then
      local due = real_time() + math.min(TRIPS_YIELDED * args.round_trip, MOST_YIELDED)
      call('ZADD', key .. ':queue', 'NX', string.format('%.6f', due), waiter(args))
      return {wait_on = key .. ':for:' .. args.holder}
    end
    call('ZREM', key .. ':queue', waiter(args))
    call('HSET', key, 'holder', args.holder, 'attempt', args.attempt or '',
      'expires', real_time() + (args.attempt and ATTEMPT_HOLD or OTHER_HOLD))
  end
  local state = version ~= args.version and call('HGET', key, 'state') or ''
  local code = code_id ~= args.code_id and call('HGET', key, 'code') or ''
  return {origin = origin, version = version, code_id = code_id}, {state, code}
end

-- Hands the lock to the first live waiter, if there is one.
local function unlock(key)
  while true do
    local first = call('ZPOPMIN', key .. ':queue')[1]
    if not first then return call('HDEL', key, 'holder') end
    local holder, attempt = string.match(first, '(.-):(.*)')
    if attempt == '' or is_live(attempt) then
      call('HSET', key, 'holder', holder, 'attempt', attempt, 'expires', real_time() + PICK_UP)
      call('LPUSH', key .. ':for:' .. holder, '')
      return call('EXPIRE', key .. ':for:' .. holder, PICK_UP)
    end
  end
end

-- Gives up the lock, or the place in its queue. raw[1] is the new state, unless it is empty.
function ops.release_shared(args, raw)
  local key = shared_key(args.study, args.what, args.origin or origin_for(args))
  if call('HGET', key, 'holder') ~= args.holder then
    call('ZREM', key .. ':queue', waiter(args))
    return {}
  end
  if (raw[1] or '') ~= '' and (not args.attempt or is_live(args.attempt)) then
    call('HSET', key, 'state', raw[1], 'version', args.version)
  end
  unlock(key)
  return {}
end
