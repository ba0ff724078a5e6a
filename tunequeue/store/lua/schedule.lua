-- What a scheduler reads, how its decisions are applied, and how a trial pauses. See schedulers/interface.py.

local function all_records(study)
  local trials = call('HVALS', study_key(study, 'open'))
  for _, json in ipairs(call('HVALS', study_key(study, 'scheduled'))) do trials[#trials + 1] = json end
  return trials
end

-- Returns the run, its events, and the trials that they name: all trials, unless the caller has the run's version.
function ops.read_changes(args)
  local run = peek(KEY.runs, args.run)
  if not run or CUT_SHORT[run.closed] then return refused('over') end
  local open, scheduled = study_key(run.study, 'open'), study_key(run.study, 'scheduled')
  local events, trials, listed = {}, {}, call('HGETALL', run_key(run, 'events'))
  for i = 1, #listed, 2 do
    events[listed[i]] = tonumber(listed[i + 1])
    trials[#trials + 1] = call('HGET', open, listed[i]) or call('HGET', scheduled, listed[i]) or nil
  end
  if args.version ~= (run.version or '') then trials = all_records(run.study) end
  return {run = run_view(run, 0), events = events, now = real_time()}, trials
end

local actions = {}

function actions.create(run, action)
  local trial, source = new_record(run.study), action.source
  enlist(run, trial)
  write_creation(run.study, {code = run.code, parent = source and source.study == run.study and source.number or nil})
  trial['until'], trial.data, trial.steps, trial.seed = action['until'], action.data, action.steps, action.seed
  set_source(run.study, trial, source)
  set_state(run.study, trial, 'ready')
end

function actions.resume(run, action, trial)
  trial['until'] = action['until']
  set_state(run.study, trial, trial.attempt and 'running' or 'ready')
end

function actions.pause(run, action, trial)
  if trial.state == 'running' then trial['until'] = 0 end
  set_state(run.study, trial, trial.state == 'running' and 'running' or 'paused')
end

function actions.stop(run, action, trial)
  trial.result = action.result or 'PRUNED'
  if trial.attempt then set_state(run.study, trial, trial.state) else finish_as_decided(run.study, trial) end
end

-- Applies a scheduler's decisions, if no others were applied since its view, and no trial that they name has changed.
function ops.apply_decisions(args)
  local run, decisions = edit(KEY.runs, args.run), args.decisions
  if not run then return refused('over') end
  if run.version == args.version then return {} end
  if (run.version or '') ~= args.seen_version or CUT_SHORT[run.closed] then return refused('stale') end
  for number, revision in pairs(args.revisions) do
    local trial = open_trial(run.study, number)
    local is_free = trial and not trial.result and (trial.run == run.id or trial.state == 'waiting')
    if not is_free or (trial.revision or 0) ~= revision then return refused('stale') end
  end
  for number, seen in pairs(args.events) do
    local events = run_key(run, 'events')
    if tonumber(call('HGET', events, number) or -1) == seen then call('HDEL', events, number) end
  end
  for _, action in ipairs(decisions.actions or {}) do
    local trial = action.number and open_trial(run.study, action.number)
    if trial and trial.state == 'waiting' then enlist(run, trial) end
    if trial then trial.data = action.data or trial.data end
    if trial or not action.number then actions[action.action](run, action, trial) end
  end
  -- The fresh trials have no attempts yet, and the run must not be over before they have.
  if decisions.fresh and decisions.idle_reason then raise_event(run, RUN_EVENT) end
  if decisions.close then close_run(run, decisions.close) end
  if run.idle_reason ~= decisions.idle_reason then changed(run) end
  run.version, run.idle_reason, run.summary = args.version, decisions.idle_reason, decisions.summary
  if next(args.events) then wake('run:' .. run.id) end  -- a paused trial waits to hear that it was seen
  end_runs_that_are_over(run.study)
  return {}
end

-- Keeps a trial's last words to its scheduler, which reads them once the trial has finished.
function ops.set_progress(args)
  local attempt = owner(args.attempt, args.number)
  if not attempt then return refused('fenced') end
  open_trial(peek(KEY.runs, attempt.run).study, args.number).progress = args.progress
  return {}
end

-- Returns the study's open trials, and the finished ones that had a scheduler.
function ops.trial_records(args)
  return {}, all_records(args.study)
end

-- Pauses a trial that has got further than at its last pause, and tells its process how things stand.
function ops.pause_trial(args)
  local attempt = owner(args.attempt, args.number)
  if not attempt then return refused('fenced') end
  local run = peek(KEY.runs, attempt.run)
  local trial = open_trial(run.study, args.number)
  if tonumber(args.steps) > tonumber(trial.steps or 0) then
    trial.steps, trial.value, trial.progress = args.steps, args.value, args.progress
    set_state(run.study, trial, 'paused')
  end
  return {
    trial = trial,
    seen = call('HEXISTS', run_key(run, 'events'), args.number) == 0,
    slot_wanted = not run.idle_reason or call('EXISTS', run_key(run, 'ready')) == 1,
    preempt = (attempt.preempt or attempt.kill_at or CUT_SHORT[run.closed]) and true or false,
  }
end
