-- A study's one sampler and one pruner, and the lock under which each is used.

-- An attempt's hold ends with the attempt. These limits are for a holder that hangs, or is no attempt.
local ATTEMPT_HOLD, OTHER_HOLD = 600, 60

-- The same origin means the same script again: its sampler goes on from where it has got to.
function ops.offer_shared(args, raw)
  if not about(args.study, 'name') then return refused('no_study') end
  local key = study_key(args.study, args.what)
  local origin = call('HGET', key, 'origin')
  if not origin or (args.origin and args.origin ~= origin) then
    call('HSET', key, 'origin', args.origin or '', 'state', raw[1])
    call('HDEL', key, 'holder')
  end
  call('HSET', key, 'version', args.version, 'code_id', args.code_id, 'code', raw[2])
  return {}
end

function ops.acquire_shared(args)
  if not about(args.study, 'name') then return refused('no_study') end
  local key = study_key(args.study, args.what)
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
  return {version = version, code_id = code_id}, {state, code}
end

local function unlock(key)
  call('HDEL', key, 'holder')
  if call('LLEN', key .. ':free') == 0 then call('LPUSH', key .. ':free', '') end
end

function ops.release_shared(args, raw)
  local key = study_key(args.study, args.what)
  if call('HGET', key, 'holder') ~= args.holder then return {} end
  unlock(key)
  local giver = args.attempt and peek(KEY.attempts, args.attempt)
  if raw[1] and (not args.attempt or (giver and not giver.revoked)) then
    call('HSET', key, 'state', raw[1], 'version', args.version)
  end
  return {}
end
