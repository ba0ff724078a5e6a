-- An attempt from dispatch to its end.

local PEAKS_KEPT = 20
local SAMPLER_HOLD = 1

function ops.dispatch(args)
  if call('HGET', KEY.dispatcher, 'round') ~= args.round then return refused('not_dispatcher') end
  call('HDEL', KEY.dispatcher, 'round')  -- a plan is applied once, and only to the snapshot it was made from
  local time, made, unwanted = now(), {}, {}
  local function gang_of(attempt) return attempt.rank and attempt.rank.gang or attempt.id end
  for _, start in ipairs(args.starts) do
    if call('HEXISTS', KEY.workers, start.attempt.worker) == 0 then unwanted[gang_of(start.attempt)] = true end
  end
  for i, start in ipairs(args.starts) do
    local attempt, gang = start.attempt, gang_of(start.attempt)
    local run, number = edit(KEY.runs, attempt.run), attempt.number and tostring(attempt.number)
    if attempt.id == gang then
      local wanted = run and not run.paused and run.closed ~= 'interrupted' and run.closed ~= 'stopped'
      unwanted[gang] = unwanted[gang] or not wanted or (number and not run.waiting[number])
    end
    if not unwanted[gang] then
      if number then
        run.waiting[number] = nil
        edit(study_key(run.study, 'open'), number).attempt = gang
        attempt.saves = call('HEXISTS', study_key(run.study, 'checkpoints'), number) == 1
      end
      if attempt.id == gang then run.attempts = run.attempts + 1 end
      attempt.started, run.served, run.gpus = time, time + i * 1e-4, run.gpus or start.gpus
      put(KEY.attempts, attempt.id, attempt)
      call('SADD', assigned_key(attempt.worker), attempt.id)
      made[#made + 1] = attempt.id
    end
  end
  for id, preempt in pairs(args.preempt) do
    local attempt = edit(KEY.attempts, id)
    if attempt then attempt.preempt = preempt end
  end
  return json_texts(made)
end

-- Gives the attempt its trial: the one it was dispatched for, else the first WAITING one, else a new one.
function ops.claim(args)
  local attempt = edit(KEY.attempts, args.attempt)
  if not attempt or attempt.revoked then return refused('fenced') end
  local run = edit(KEY.runs, attempt.run)
  local study, number = run.study, attempt.number
  local open, waiting = study_key(study, 'open'), study_key(study, 'waiting')

  local function take(taken, trial)
    enlist(run, trial)
    if trial.member and not run.scheduler then  -- it goes on as an ordinary trial
      trial.member = nil
      call('SREM', study_key(study, 'members'), taken)
    end
    trial.seed = trial.seed or tonumber(string.sub(redis.sha1hex(run.seed .. ':' .. taken), 1, 7), 16)
    trial.attempt, trial.code, trial.claim = attempt.id, run.code, args.claim
    trial.tries = (trial.tries or 0) + 1
    return {host = args.host, gpus = {json = args.gpus}, seed = trial.seed, code = run.code, attempts = trial.tries}
  end

  if not number then
    local late = run.deadline and real_time() >= run.deadline
    if run.closed or run.paused or late or has_enough(run) then return refused('unwanted') end
    number = tonumber(call('ZRANGE', waiting, 0, 0)[1] or '')
    if number then
      call('ZREM', waiting, number)
      write_state(study, number, 'RUNNING')
    elseif args.may_create then
      number = new_trial(run, take)
    else
      return refused('nothing_waiting')
    end
  end
  local trial = edit(open, number)
  if trial.claim ~= args.claim then
    for name, value in pairs(take(number, trial)) do write_attr(study, number, name, value) end
  end
  local checkpoint = peek(study_key(study, 'checkpoints'), number)
  for _, rank in ipairs(ranks_of(attempt)) do rank.number, rank.saves, rank.claimed = number, checkpoint ~= nil, true end
  local parent = trial.member and trial.member.parent
  return {
    number = number, tries = trial.tries, seed = trial.seed, old_code = trial.old_code, parent = parent,
    checkpoint = parent and peek(study_key(study, 'checkpoints'), parent) or checkpoint,
  }
end

function ops.history(args)
  local attempt = peek(KEY.attempts, args.attempt)
  local trial = attempt and attempt.number and peek(study_key(peek(KEY.runs, attempt.run).study, 'open'), attempt.number)
  return {crashes = trial and trial.crashes, losses = trial and trial.losses, overflows = trial and trial.overflows}
end

local function remember_peak(run, field, peak)
  if not peak then return end
  run[field] = run[field] or {}
  table.insert(run[field], peak)
  if #run[field] > PEAKS_KEPT then table.remove(run[field], 1) end
end

local function record_result(run, number, args, error)
  local study, verdict = run.study, args.verdict
  write_attr(study, number, 'outcome', verdict.outcome)
  for name, value in pairs(args.attrs) do write_attr(study, number, name, value) end
  write_state(study, number, verdict.state, args.values and json_list(args.values))
  local checkpoint = edit(study_key(study, 'checkpoints'), number)
  if checkpoint then checkpoint.values, checkpoint.infeasible = args.values, args.infeasible end
  local is_failure = verdict.failure == 'always' or (verdict.failure and tally(study, 'complete') == 0)
  if is_failure then call('SET', run_key(study, run.id, 'error'), error) end
  close_trial(study, number, verdict.state, is_failure)
  if run.target or run.patience then
    apply_stop_rules(run, verdict.state == 'COMPLETE' and not args.infeasible and args.values[1] or nil)
  end
end

-- The one step in which a slot is freed and its trial finished, or listed to go on.
function ops.finish(args, raw)
  local attempt = peek(KEY.attempts, args.attempt)
  if not attempt or attempt.done then return {} end
  local orphaned = attempt.revoked == 'lost' or attempt.revoked == 'left'
  if orphaned ~= (args.orphaned or false) then return refused('fenced') end
  call('SREM', assigned_key(attempt.worker), attempt.id)
  local error = raw[1]
  if attempt.rank then attempt, args, error = leave_gang(attempt, args, error) end
  if not attempt then return {} end
  drop(KEY.attempts, attempt.id)
  local run, number, verdict = edit(KEY.runs, attempt.run), attempt.number, args.verdict
  local study = run.study
  -- Sent to a worker that was already dead, say: a trial that never began there did not bring it down.
  if args.orphaned and not attempt.claimed then verdict = {} end
  run.attempts = run.attempts - 1
  remember_peak(run, 'gpu_peaks_mib', args.gpu_mib)
  remember_peak(run, 'ram_peaks_mib', args.ram_mib)
  if verdict.crowd_limit then run.crowd_limit = math.min(run.crowd_limit or math.huge, verdict.crowd_limit) end
  if args.kind == 'exhausted' then run.closed = run.closed or 'exhausted' end
  if args.kind == 'deferred' then run.hold_until = now() + SAMPLER_HOLD end
  for _, what in ipairs({'sampler', 'pruner'}) do
    local held = call('HMGET', study_key(study, what), 'holder', 'attempt')
    if held[1] and held[2] == attempt.id then unlock(study_key(study, what)) end
  end

  local trial = number and edit(study_key(study, 'open'), number)
  if trial then
    trial.attempt = nil
    -- A result does not stand if Redis has since lost the claim or the parameters that it rests on.
    local stands = args.number == number and (not args.mark or journal_reaches(study, args.mark[1], args.mark[2]))
    if verdict.state and stands then
      record_result(run, number, args, error)
    elseif trial.fate then
      meet_fate(run, number)
    elseif attempt.stopped then
      stop_trial(study, number)
    else
      if verdict.count then trial[verdict.count] = (trial[verdict.count] or 0) + 1 end
      run.waiting[tostring(number)] = verdict.need or attempt.need or {}
    end
  end
  changed(run)
  settle(study)
  local checkpoint = number and peek(study_key(study, 'checkpoints'), number)
  return {collect = checkpoint and checkpoint.state ~= nil}
end
