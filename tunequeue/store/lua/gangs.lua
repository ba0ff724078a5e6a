-- A gang is one attempt for each rank. Rank 0's owns the trial, and stays until the last has finished.

local GANG_GRACE = 3  -- for the other ranks to end by themselves, and say why

local function ranks_of(attempt)
  if not attempt.rank then return {edit(KEY.attempts, attempt.id)} end
  local ranks, gang = {}, attempt.rank.gang
  for index = 0, peek(KEY.runs, attempt.run).processes - 1 do
    ranks[#ranks + 1] = edit(KEY.attempts, index == 0 and gang or gang .. '-' .. index)
  end
  return ranks
end

-- Adds a rank to the roster, and returns the roster's lines so far.
function ops.join_gang(args, raw)
  local attempt = peek(KEY.attempts, args.attempt)
  if not attempt or attempt.revoked or attempt.ends_at then return refused('fenced') end
  local key, fields = gang_key(attempt.rank.gang), {}
  call('HSETNX', key, attempt.rank.index, raw[1])
  for index = 0, peek(KEY.runs, attempt.run).processes - 1 do fields[index + 1] = call('HGET', key, index) or '' end
  return {}, fields
end

-- Weighs a rank's ending. After the last, returns rank 0's attempt with the ending that counts.
local function leave_gang(attempt, args, error)
  local key = gang_key(attempt.rank.gang)
  if args.weight > tonumber(call('HGET', key, 'weight') or -1) then
    call('HSET', key, 'weight', args.weight, 'args', cjson.encode(args), 'error', error)
  end
  local leader = edit(KEY.attempts, attempt.rank.gang)
  if attempt.id == leader.id then leader.done, leader.revoked = true, 'finished' else drop(KEY.attempts, attempt.id) end
  local left = 0
  for _, rank in ipairs(ranks_of(attempt)) do
    if not rank.done then
      left = left + 1
      if args.weight > 0 then rank.ends_at = rank.ends_at or now() + GANG_GRACE end
    end
  end
  wake('dispatcher')
  if left > 0 then return end
  local counting = call('HMGET', key, 'args', 'error')
  call('DEL', key)
  return leader, cjson.decode(counting[1]), counting[2]
end
