-- Runs one operation. The reply is its JSON, then its raw bytes.

local stored_format = tonumber(call('GET', KEY.format) or FORMAT)
if stored_format > FORMAT then
  return {cjson.encode({refused = 'newer_format', stored = stored_format, known = FORMAT})}
end

local raw = {}
for i = 3, #ARGV do raw[i - 2] = ARGV[i] end
local reply, bytes = ops[ARGV[1]](cjson.decode(ARGV[2]), raw)
if type(reply) == 'string' or not reply.refused then write_back() end
bytes = bytes or {}
table.insert(bytes, 1, type(reply) == 'string' and reply or cjson.encode(reply))
return bytes
