-- A study's samplers and pruners, and the lock under which each is used. An object is named by the digest of the state
-- that it began with, so the same script goes on where its sampler has got to, and another script has its own.

-- An attempt's hold ends with the attempt. These limits are for a holder that hangs, or is no attempt.
local ATTEMPT_HOLD, OTHER_HOLD = 600, 60
local UNUSED_KEPT = 8

local function shared_key(study, what, origin) return study_key(study, what .. ':' .. origin) end

local function delete_shared(study, what, origin)
  call('DEL', shared_key(study, what, origin), shared_key(study, what, origin) .. ':free')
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

function ops.acquire_shared(args)
  if not about(args.study, 'name') then return refused('no_study') end
  local origin = origin_for(args)
  local key = shared_key(args.study, args.what, origin)
  local held = call('HMGET', key, 'holder', 'expires', 'attempt', 'version', 'code_id')
  local holder, expires, attempt, version, code_id = held[1], held[2], held[3], held[4], held[5]
  if not version then return refused('absent') end
  if args.holder then
    local taker = args.attempt and peek(KEY.attempts, args.attempt)
    if args.attempt and (not taker or taker.revoked) then return refused('fenced') end
    -- An attempt meets a hold of its own if Redis has lost the write that ended it.
    local own = holder == args.holder or attempt == args.attempt
    if holder and not own and tonumber(expires) > real_time() then
      local holding = peek(KEY.attempts, attempt)
      if attempt == '' or (holding and not holding.revoked) then return {wait_on = key .. ':free'} end
    end
    call('HSET', key, 'holder', args.holder, 'attempt', args.attempt or '',
      'expires', real_time() + (args.attempt and ATTEMPT_HOLD or OTHER_HOLD))
  end
  local state = version ~= args.version and call('HGET', key, 'state') or ''
  local code = code_id ~= args.code_id and call('HGET', key, 'code') or ''
  return {origin = origin, version = version, code_id = code_id}, {state, code}
end

local function unlock(key)
  call('HDEL', key, 'holder')
  if call('LLEN', key .. ':free') == 0 then call('LPUSH', key .. ':free', '') end
end

function ops.release_shared(args, raw)
  local key = shared_key(args.study, args.what, args.origin or origin_for(args))
  if call('HGET', key, 'holder') ~= args.holder then return {} end
  unlock(key)
  local giver = args.attempt and peek(KEY.attempts, args.attempt)
  if raw[1] and (not args.attempt or (giver and not giver.revoked)) then
    call('HSET', key, 'state', raw[1], 'version', args.version)
  end
  return {}
end
